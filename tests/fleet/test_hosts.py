import contextlib

import pytest
from ClusterShell.NodeSet import NodeSet
from hypothesis import given, settings
from hypothesis import strategies as st

from pytest_accelsmoke.errors import InputError
from pytest_accelsmoke.fleet.hosts import Host, is_host_name, parse_host_lines, parse_hosts
from pytest_accelsmoke.nodeset import expand, fold

seeded = settings(derandomize=True, max_examples=150, deadline=None, database=None)


@pytest.mark.parametrize(
    ("hosts", "names"),
    [
        ("tn[08-10]", "tn08 tn09 tn10"),
        ("b,a, c,,a", "b a c"),
        ("tn[1-3,7]!tn2,login", "tn1 tn3 tn7 login"),
        ("r[1-2]n[0-2/2]", "r1n0 r1n2 r2n0 r2n2"),
        ("ops@10.0.0.[1-2] fe80::1", "ops@10.0.0.1 ops@10.0.0.2 fe80::1"),
        ("TN1,tn1", "TN1"),
    ],
)
def test_node_sets_and_lists(hosts, names):
    assert [host.name for host in parse_hosts(hosts)] == names.split()


def test_a_list_longer_than_any_file_name():
    assert len(parse_hosts(",".join(f"node{number}" for number in range(500)))) == 500


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_host_file_as_people_keep_it(tmp_path, encoding):
    lines = [
        "# rack 1, Bob's",
        "tn01 slots=8 max_slots=8",
        "",
        "  tn02:8\t# MPICH",
        "tn01 slots=8",
        "tpu[1-2]  ACCEL=TPU expect = 4",
        "npu1 activate='source /opt/set env.sh # all' accel=npu",
        'npu2 activate=A=1 . "/opt/b c.sh" && B=2 expect=8  # unquoted',
    ]
    (tmp_path / "hosts").write_bytes("\r\n".join(lines).encode(encoding))
    assert parse_hosts(str(tmp_path / "hosts")) == [
        Host("tn01"),
        Host("tn02"),
        Host("tpu1", "tpu", 4),
        Host("tpu2", "tpu", 4),
        Host("npu1", "npu", activate="source /opt/set env.sh # all"),
        Host("npu2", expect=8, activate='A=1 . "/opt/b c.sh" && B=2'),
    ]


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("# nothing\n", "names no host"),
        ("a\n-oProxyCommand", "line 2: '-oProxyCommand' is not a host name"),
        ("../a", "not a host name"),
        ("$(reboot)", "not a host name"),
        ("tn[01-04", "unmatched bracket"),
        ("tn[4-1]", "not a range"),
        ("tn[1-99999999999]", "limit of 100,000 hosts"),
        ("a[1-999]b[1-999]", "limit of 100,000 hosts"),
        ("a expcet=8", "unknown setting expcet="),
        ("a expect=all", "needs a number"),
        ("a accel=", "needs a value"),
        ("a activate='source x", "quote is not closed"),
        ("a expect=4\na expect=8", "already has expect=4"),
        ("expect=8", "must follow a host"),
        ("a\n8\n", "line 2: '8' is not a host name"),
        ("a\nb port=2222\n", "line 2: port= cannot be used here"),
        ("a port=ssh", "needs a number from 1"),
        ("a\n10.0.0.2 b\n", "line 2: an address beside a name"),
        ("tn01; the old one\n", "line 1: `;` may start a comment"),
        ("Cluster A\nhost,rack\na,1\n", "line 2: this looks like a table's header"),
        ("rack,host\nr1,a\nr2\n", "line 3: the host's column is empty"),
        ("a\n!a\n", "names no host"),
    ],
)
def test_what_cannot_be_meant_is_refused_with_the_cause(text, cause):
    with pytest.raises(InputError, match=cause):
        parse_host_lines(text, "hosts")


@pytest.mark.parametrize(
    "text",
    [
        "tn[01-03]\n!tn03\n",
        "! TN03\ntn01\ntn02\nops@tn03\n",
        "tn01 8\ntn02\t8\n",
        "tn01,8\ntn02,8\n",
        "tn01 8 tn02 8\n",
        "tn01 8 all.q@tn01 UNDEFINED\ntn02 8 all.q@tn02 UNDEFINED\n",
        "; rack one\ntn01 ; the old one\ntn02 slots=8 ;new\n",
        "tn01;tn02\n",
        "hostname\ntn01\ntn02\n",
        'Rack,"Host Name",Note\nr1,tn01,"old, slow"\n,,\nr1,tn02,\n',
        "sep=;\nnode;gpus\ntn01;8\ntn02;8\nTotal;16\n",
        "NAME   STATUS   AGE\ntn01   Ready    3d\ntn02   Ready    3d\n",
    ],
)
def test_exclusions_counts_comments_and_tables(text):
    assert parse_host_lines(text, "hosts") == [Host("tn01"), Host("tn02")]


def test_a_port_reaches_ssh_from_a_line_or_a_column():
    for text in ("ops@a port=2222 expect=4\n", "host,port,expect\nops@a,2222,4\n"):
        (host,) = parse_host_lines(text, "hosts", ports=True)
        assert (host.node, host.expect, host.destination) == ("a", 4, "ssh://ops@a:2222")


@pytest.mark.parametrize("missing", ["./hosts", "hosts.txt"])
def test_a_missing_file_is_not_taken_for_a_host(missing):
    with pytest.raises(InputError, match="cannot read"):
        parse_hosts(missing)


@pytest.mark.parametrize(
    ("names", "folded"),
    [
        ("tn03 tn01 tn02 tn07 login", "login,tn[01-03,07]"),
        ("n9 n10 n", "n,n[9-10]"),
        ("g1.dc2.example g2.dc2.example", "g[1-2].dc2.example"),
    ],
)
def test_folding(names, folded):
    assert fold(names.split()) == folded


@seeded
@given(st.sets(st.from_regex(r"(a|r[12]n)(0?[0-9]|1[01])?(-ib|\.x1\.y)?", fullmatch=True), min_size=1))
def test_a_folded_set_expands_to_its_names_here_and_in_clustershell(names):
    assert set(expand(fold(names))) == set(NodeSet(fold(names))) == names


@seeded
@given(
    st.lists(st.sampled_from([*"a1-,;![]:=# '\"\n/@.", "host", "expect=", "activate=", "slots=2"]), max_size=12).map(
        "".join
    )
)
def test_any_text_is_refused_or_gives_names_that_are_safe_for_ssh(text):
    with contextlib.suppress(InputError):
        for host in parse_host_lines(text, "hosts"):
            assert is_host_name(host.name)
            assert host.name[0] not in "-."
