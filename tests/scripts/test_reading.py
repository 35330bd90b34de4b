"""What is read from a script's text. No Slurm is needed, and no shell."""

import pytest

from atf.errors import BadInput
from atf.scripts import options, script, shell
from atf.scripts.script import CannotTell
from atf.scripts.words import UNKNOWN, Variables

JOB = {"SLURM_NNODES": "2", "SLURM_NTASKS": "8", "SLURM_JOB_CPUS_PER_NODE": "16(x2)"}


def sruns(text, *arguments):
    calls = shell.follow(text, Variables(JOB, {"FROM_LOGIN": "3"}, arguments)).calls
    return [call for call in calls if call.name == "srun"]


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("N=4\nsrun -n $N x", ["-n 4 x"]),
        ('G=2; srun -n$((G * SLURM_NNODES + 1)) --gres=gpu:"${G}" x', ["-n5 --gres=gpu:2 x"]),
        ('OPTS="-n2  -c 3"\nsrun $OPTS "$OPTS"', ["-n2 -c 3 -n2  -c 3"]),
        ('A=(-n2 "-c3")\nA+=(--exact)\nsrun "${A[@]}" x', ["-n2 -c3 --exact x"]),
        ("srun -n ${NOT_SET:-6} -c${FROM_LOGIN:-1} -G${1:-9} x", ["-n 6 -c3 -G7 x"]),
        ("srun -c ${SLURM_JOB_CPUS_PER_NODE%%(*} x", ["-c 16 x"]),
        ("srun -n 2 \\\n  -c 3 > out.log x 2>&1", ["-n 2 -c 3 x"]),
        ("time /usr/bin/srun -n2 x | tee log", ["-n2 x"]),
        ("timeout 2h srun -n2 x || exit 1\nsrun y", ["-n2 x", "y"]),
        ("cd work && srun x\ncd work || srun y\nexit\nsrun z", ["x"]),
        ("for n in 1 {2..3}; do srun -n$n x & done; wait", ["-n1 x", "-n2 x", "-n3 x"]),
        ("for ((i=0; i<SLURM_NNODES; i++)); do srun -r $i x; done", ["-r 0 x", "-r 1 x"]),
        ('if [ "$SLURM_NNODES" -gt 1 ]; then srun a; else srun b; fi', ["a"]),
        ("if [[ -z $SLURM_GPUS ]]; then N=1; else N=2; fi; srun -n$N x", ["-n1 x"]),
        ("case $SLURM_NNODES in 1) srun a;; *) srun b;; esac", ["b"]),
        ('go() { local N=2; srun -n$N "$@"; }\nN=5\ngo x y\nsrun -n$N z', ["-n2 x y", "-n5 z"]),
        ("(N=1); N=2; (N=3); srun -n$N x", ["-n2 x"]),
        ("ip=$(srun -N1 hostname -i)\nsrun x $ip", ["-N1 hostname -i", "x ?"]),
        ('RUN="srun -n2"\n$RUN x\neval "$RUN y"\nbash -c "$RUN z"', ["-n2 x", "-n2 y", "-n2 z"]),
        ("cat > inner.sh <<EOF\nsrun a\nEOF\n# srun b\necho srun c 'srun d'", []),
        ("N=1\nif probe; then N=2; fi\nsrun -n$N x", ["-n? x"]),
        ("N=1; read N < file; srun -n$N x", ["-n? x"]),
        ("srun -n2 \\ \n  x", ["-n2  "]),
    ],
)
def test_each_srun_is_found_with_its_words(text, expected):
    found = [" ".join(call.words[1:]).replace(UNKNOWN, "?") for call in sruns(text, "7")]
    assert found == expected


def test_only_what_is_exported_or_unset_reaches_a_step():
    text = "A=1; export B=2; SLURM_NTASKS=4; unset SLURM_NNODES\nC=3 srun x\nenv -u B srun y"
    first, second = sruns(text)
    common = {"SLURM_NTASKS": "4", "SLURM_NNODES": None}
    assert (first.changes, second.changes) == (
        {"B": "2", "C": "3", **common},
        {"B": None, **common},
    )


@pytest.mark.parametrize(
    "text",
    [
        "\nls | xargs -n1 srun -n1 x",
        "\nif true; then srun x",
        "\nfor n in {1..999}; do srun x; done",
        "\nf() { f; }; f",
    ],
)
def test_an_srun_that_is_out_of_reach_names_its_line(text):
    with pytest.raises(CannotTell) as caught:
        sruns(text)
    assert caught.value.line == 2


def test_options_are_read_as_getopt_does():
    words = "-lN2 -c 3 --tasks-per-node 4 --exclusive --cpus-per-t=5 --gpu=1 -K x --mem=1"
    parsed = options.parse("srun", words.split())
    assert options.only(parsed.options, options.REQUEST) == {
        "nodes": "2", "cpus-per-task": "5", "ntasks-per-node": "4", "exclusive": "",
    }  # fmt: skip
    assert (parsed.foreign, parsed.rest) == (["--gpu=1"], ["x", "--mem=1"])


@pytest.mark.parametrize(
    ("head", "asked", "flaws", "warned"),
    [
        ('#SBATCH -G 2 -C "a|b" # -c9\n\n# note\n#SBATCH -c3', "-G2 -Ca|b -c3", 0, 0),
        ("#SBATCH -G2\nmodule purge\n#SBATCH -c3", "-G2", 0, 1),
        ("#SBATCH -G2 \\\n  -c3", "-G2", 0, 1),
        ("#SBATCH -G2\n  #SBATCH -c3\n##SBATCH -n4\n# SBATCH -n5", "-G2", 0, 1),
        ("#SBATCH \u2013gpus=2", "-G2", 1, 0),
        ("#SBATCH -G2\r", "-G2", 1, 0),
    ],
)
def test_directives_are_read_as_sbatch_does(head, asked, flaws, warned):
    job = script.of_text("job", f"#!/usr/bin/env bash\n{head}\nsrun x\n")
    assert job.request == options.parse("sbatch", asked.split()).options
    assert (len(job.flaws), len(job.traps), "srun" in job.body) == (flaws, warned, True)


def test_the_command_line_overrules_variables_which_overrule_the_script(tmp_path):
    (tmp_path / "j").write_text("#!/bin/sh\n#SBATCH -A a -p b --mem=1G -c2\n")
    environ = {"SBATCH_ACCOUNT": "x", "SBATCH_PARTITION": "y"}
    job = script.of_command(["sbatch", "-pz", "--mem-per-cpu=5", "j", "arg"], tmp_path, environ)
    assert job.request == {
        "account": "x",
        "partition": "z",
        "cpus-per-task": "2",
        "mem-per-cpu": "5",
    }
    assert job.arguments == ("arg",)


@pytest.mark.parametrize(
    "content", [b"", "#!/bin/sh\n".encode("utf-16"), b"#" * 5_000_000], ids=len
)
def test_a_file_that_is_no_script_is_refused(tmp_path, content):
    (tmp_path / "j").write_bytes(content)
    with pytest.raises(BadInput):
        script.read(tmp_path / "j")
