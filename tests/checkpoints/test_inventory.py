"""The table of hosts, from the real listing command run on folders that stand for the hosts' disks."""

import subprocess

import pytest

from pytest_accelsmoke.checkpoints.findings import any_failure
from pytest_accelsmoke.checkpoints.inventory import listing_command, take_inventory
from pytest_accelsmoke.fleet.ssh import Reply

DEAD = Reply("dead", 255, "", "ssh: connect to host dead port 22: No route to host\n", 0)


@pytest.fixture
def host(tmp_path):
    def host(name, ranks, latest=None, inside=""):
        folder = tmp_path / name / "it's a $(run)"
        (folder / "step3").mkdir(parents=True)
        (folder / "config.json").touch()
        if latest:
            (folder / "latest").write_text(latest)
        for file in ["mp_rank_00_model_states.pt", *(f"zero_pp_rank_{r}_mp_rank_00_optim_states.pt" for r in ranks)]:
            (folder / "step3" / file).write_text("data")
        listing = subprocess.run(listing_command(folder / inside), shell=True, capture_output=True, text=True)
        return Reply(name, listing.returncode, f"Welcome!\n{listing.stdout}", listing.stderr, 0)

    return host


@pytest.mark.parametrize("inside", ["", "step3"])
def test_shared_files_come_from_the_host_of_rank_0(host, inside):
    found = take_inventory(
        [host("b", [2, 3], inside=inside), host("a", [0, 1], "step3\r\n", inside)], None, 2, lenient=False
    )
    assert (found.tag, found.findings) == ("step3", [])
    sources = {name: file.host for name, file in found.sources().items()}
    assert (len(sources), sources["config.json"], sources["mp_rank_00_model_states.pt"]) == (6, "a", "a")


def test_the_table_names_held_and_missing_ranks(host):
    found = take_inventory([host("a", [0, 1, 2]), DEAD, host("c", [6, 8])], None, 3, lenient=True)
    assert [row[:4] for row in found.table()[1:]] == [
        ("a", "yes", "0-2", "-"),
        ("dead", "no", "-", "3-5"),
        ("c", "yes", "6,8", "7"),
    ]
    assert "no host has rank 3-5,7" in found.findings[-1].message
    assert any_failure(found.findings)


@pytest.mark.parametrize(
    ("odd", "words"),
    [
        (lambda host: DEAD, "No route to host"),
        (lambda host: host("b", []), "holds no rank"),
        (lambda host: host("b", [2], "step2"), "`latest` at step2"),
        (lambda host: host("b", [2], inside="absent"), "cannot list"),
    ],
)
def test_an_odd_host_stops_a_strict_gather_only(host, odd, words):
    replies = [host("a", [0, 1], "step3"), odd(host)]
    for lenient, severity in ((False, "fail"), (True, "note")):
        (found,) = take_inventory(replies, None, None, lenient).findings
        assert (found.code, found.severity) == ("odd-host", severity)
        assert words in found.message


def test_one_file_for_each_fsdp_rank():
    def host(name, *ranks):
        lines = ["@folder /actor", *(f"@file 9 ./model_world_size_4_rank_{rank}.pt" for rank in ranks)]
        return Reply(name, 0, "\n".join(lines), "", 0)

    assert len(take_inventory([host("a", 0, 1), host("b", 2, 3)], None, 2, lenient=False).sources()) == 4
    (found,) = take_inventory([host("a", 0, 1), host("b", 3)], None, None, lenient=False).findings
    assert "model_world_size_4_rank_2.pt" in found.message
