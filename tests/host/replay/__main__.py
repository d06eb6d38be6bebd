import sys

from tests.host.replay import replay

for path in sys.argv[1:]:
    try:
        result = replay(path)
    except (OSError, ValueError) as error:
        print(f"{path}: {error}")
        continue
    print(f"{path}: {result.verdict}")
    for finding in result.findings:
        print(f"  {finding.severity} {finding.code} {finding.device or ''} ({finding.blame}) {finding.message}")
