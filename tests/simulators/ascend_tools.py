"""npu-smi and hccn_tool on a made-up machine. The layouts are those of `npucli` in hicann/driver."""

SCRIPT = """#!/bin/sh
echo "${0##*/} $*" >> "$0.calls"
[ -f "$0.answers/$*" ] || { echo "This device does not support querying $3."; exit 215; }
. "$0.answers/$*.sh"
"""
PROGRAMS = {"npu-smi": "/usr/local/sbin/npu-smi", "hccn_tool": "/usr/local/Ascend/driver/tools/hccn_tool"}


def answer(machine, command, output, status=0):
    name, _, arguments = command.partition(" ")
    machine.write(PROGRAMS[name], SCRIPT).path(PROGRAMS[name]).chmod(0o755)
    machine.write(f"{PROGRAMS[name]}.answers/{arguments}", output)
    machine.write(f"{PROGRAMS[name]}.answers/{arguments}.sh", f'/bin/cat "$0.answers/$*"\nexit {status}')


def calls(machine):
    logs = [machine.path(f"{program}.calls") for program in PROGRAMS.values()]
    return [line for log in logs if log.exists() for line in log.read_text().splitlines()]


def answer_as_healthy(machine, count):
    for card in range(count):
        board = {"NPU ID": card, "Serial Number": f"10235A00{card}", "Firmware Version": "7.1.0.7.220"}
        answer(machine, f"npu-smi info -t board -i {card}", lines(board))
        set_ecc(machine, card)
        set_hccs(machine, card)
        set_port(machine, card)


def lines(fields):
    return "\n".join(f"\t{name:<30} : {value}" for name, value in fields.items())


def set_codes(machine, card, codes):
    answer(machine, f"npu-smi info -t health -i {card} -c 0", lines({"Health Status": "Alarm", "Error Code": codes}))


def ecc_lines(chip=0, single=0, double=0, lifetime=0, isolated=0):
    return lines(
        {
            "HBM Single Bit Error Count": single,
            "HBM Double Bit Error Count": double,
            "HBM Single Bit Aggregate Total Err Cnt": single,
            "HBM Double Bit Aggregate Total Err Cnt": double + lifetime,
            "HBM Single Bit Isolated Pages Count": 0,
            "HBM Double Bit Isolated Pages Count": isolated,
            "Chip ID": chip,
        }
    )


def set_ecc(machine, card, **counts):
    head = lines({"NPU ID": card, "Chip Count": 1})
    answer(machine, f"npu-smi info -t ecc -i {card}", f"{head}\n\n{ecc_lines(**counts)}")


def set_hccs(machine, card, status="OK", lanes="4 4 4 4 4 4 4", errors=0):
    fields = {
        "hccs health status": status,
        "hccs lane mode": f"[{lanes} ]",
        "hccs retry count": "[0 0 0 0 0 0 0 ]",
        "hccs error count": f"[0 {errors} 0 0 0 0 0 ]",
    }
    answer(machine, f"npu-smi info -t hccs -i {card} -c 0", lines(fields))


def set_port(machine, port, link="UP", times_up=1, health="Success"):
    answer(machine, f"hccn_tool -i {port} -link -g", f"link status: {link}")
    answer(machine, f"hccn_tool -i {port} -link_stat -g", f"[devid {port}]link up count       : {times_up}")
    answer(machine, f"hccn_tool -i {port} -net_health -g", f"net health status: {health}")
