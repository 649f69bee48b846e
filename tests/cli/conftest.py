import json
from dataclasses import dataclass

import pytest

from vllm_patches.cli import main


@dataclass
class Outcome:
    status: int
    report: dict

    @property
    def states(self):
        return {check["name"]: check["state"] for check in self.report["checks"]}

    def check(self, name):
        [found] = [check for check in self.report["checks"] if check["name"] == name]
        return found

    def only_failure(self):
        [failure] = [check for check in self.report["checks"] if check["state"] in ("fail", "unknown")]
        assert (self.status, self.report["ok"]) == (1, False)
        assert failure["remedy"]
        return failure


@pytest.fixture
def doctor(capsys):
    def run(url, *arguments):
        capsys.readouterr()
        status = main(["doctor", "--url", url, "--json", *arguments])
        return Outcome(status, json.loads(capsys.readouterr().out))

    return run
