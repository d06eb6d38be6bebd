import pytest

from pytest_accelsmoke.diagnosis.prefilter import Prefilter
from pytest_accelsmoke.diagnosis.signatures import SignatureSet

PREFILTER = Prefilter(SignatureSet(["uncorrectable ECC error", "EI0006", "exitcode -9"]).signatures)


def phrases(text):
    return [signature.phrase for signature in PREFILTER.possible_in(text)]


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        (b"", []),
        (b"\xff(ei0006)", ["EI0006"]),
        (b"EI00061", []),
        (b"EIN0006", []),
        (b"ExitCode: -9", ["exitcode -9"]),
        (b"uncorrectable ECC errors", []),
    ],
)
def test_a_signature_needs_each_of_its_words_and_numbers(text, expected):
    assert phrases(text) == expected


def test_words_are_found_across_the_pieces_of_a_block():
    for before in range(2**16 - 30, 2**16 + 2):
        assert phrases(b"." * before + b"UNCORRECTABLE_ECC_ERROR") == ["uncorrectable ECC error"], before
