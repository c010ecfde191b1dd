"""`%cluster` and `%%cluster`, in a real kernel."""

from pathlib import Path

import pytest

from clustersession.frontends.cli.main import verbs
from tests.integration.helpers import write
from tests.integration.kernel import Kernel

UP = "%cluster up --name warm --nodes 3 --gpus 0"
LOOP = """
from clustersession import elastic
net = torch.nn.Linear(2, 1)
loop = elastic.Loop(net, torch.optim.SGD(net.parameters(), lr=0.1))
for step in loop.steps(10**6):
    with step:
        loop.model(torch.ones(2)).sum().backward()
        step.update()
    time.sleep(0.02)
"""


@pytest.fixture(scope="module")
def _kernel(home):
    kernel = Kernel(home.parent)
    yield kernel
    kernel.close()


@pytest.fixture
def nb(_kernel, trio, tmp_path):
    _kernel.run(f"%cd {tmp_path}\n{UP}")
    _kernel.run("%%cluster --setup\nimport sys, time, torch\nimport torch.distributed as dist")
    yield _kernel
    trio.reset_cells()


def test_it_has_the_command_lines_verbs_with_help(nb):
    listed = nb.run("%cluster").text
    for verb in {*verbs.list_commands(), "push", "pull"} - {"top", "gc", "prune", "demo"}:
        assert f"\n  {verb} " in listed
    assert "--replace" in nb.run("%cluster kill --help").text
    assert "--background" in nb.run("%%cluster --help\n1").text


def test_up_again_attaches_and_python_gets_the_session_and_the_job(nb, trio):
    write("hello.py", "import sys; print('hello', *sys.argv[1:])")
    up = nb.run(f"s = {UP}")
    assert "3 of 3 nodes ready" in up.shown("text/html")[0]
    assert nb.run("list(s.nodes().pid)").text.strip() == str(list(trio.nodes().pid))
    ran = nb.run("epochs = 3\njob = %cluster run hello.py --epochs $epochs\njob.state")
    assert "] hello --epochs 3\n" in ran.text
    assert ran.text.endswith("'succeeded'\n")
    assert "on a node" in nb.run("%cluster shell {s.nodes().node[0]} -- echo on a node").text


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        ("%cluster kil node-1", "did you mean 'kill'?"),
        ("%cluster kill", "Missing argument 'NODE'"),
        ("%cluster kill node-99", "has no node 'node-99'"),
        ("%cluster scale many", "not a valid integer"),
        ("%cluster run 'open", "No closing quotation"),
        ("%cluster push nothing", "no variable 'nothing'"),
        ("%cluster pull net.weight", "as in `pull x=net.weight`"),
        ("%cluster pull x=(1 +", "is not a Python expression"),
        ("%cluster pull x --rnak 1", "no option --rnak"),
        ("%cluster kill node-99  # it's slow", "has no node 'node-99'"),
        ("%cluster shell node-0", "in a terminal"),
        ("%%cluster --ranks two\n1", "such as 0,2-3"),
        ("%%cluster --ranks 9\n1", "no rank 9"),
        ("%%cluster --setup --live\n1", "do not go together"),
        ("%%cluster --live\n1", "No job is running"),
    ],
)
def test_a_mistake_gives_one_line(nb, mistake, message):
    [line] = nb.run(mistake, "error").text.splitlines()
    assert line.startswith("UsageError: ")
    assert message in line


def test_completion(nb, trio):
    write("clustersession.toml", "[big-gpus]\nprovider = 'local'")
    node = trio.nodes().node[0]
    assert nb.complete("%cluster sca") == ["%cluster scale"]
    assert f"%cluster kill {node}" in nb.complete("%cluster kill ")
    assert f"%cluster restart {node}" in nb.complete("%cluster restart node-")
    assert nb.complete("s = %cluster up big-") == ["s = %cluster up big-gpus"]
    assert nb.complete("%cluster kill --rep") == ["%cluster kill --replace"]
    assert nb.complete("%%cluster --back") == ["%%cluster --background"]


def test_output_streams_while_the_cell_runs(nb):
    cell = nb.begin("%%cluster\nimport os\nprint('early')\nwhile not os.path.exists('go'): pass")
    nb.read_until(cell, "[0-2] early")
    Path("go").touch()
    assert nb.finish(cell).status == "ok"


def test_values_and_plots_display_once(nb):
    assert nb.run("%%cluster\nrank // 2").text == "[0-1] 0\n[2] 1\n"
    assert nb.run("%%cluster\nrank;").text == ""
    [table] = nb.run("%%cluster\nimport pandas\npandas.DataFrame({'a': [1]})").shown("text/html")
    assert "<table" in table
    nb.run("%%cluster\nimport matplotlib.pyplot as plt")
    plot = "%%cluster\nplt.plot([1, 2]); plt.show()\nplt.plot([rank]);"
    assert len(nb.run(plot).shown("image/png")) == 1 + 3
    html = (
        "%%cluster --ranks 1\nfrom IPython.display import HTML, display\ndisplay(HTML('<b>b</b>'))"
    )
    assert nb.run(html).shown("text/html") == ["<b>b</b>"]
    assert "[0] from a shell" in nb.run("%%cluster --ranks 0\n!echo from a shell").text


def test_tqdm_gives_one_bar(nb):
    cell = nb.run(
        "%%cluster\nfrom tqdm.auto import tqdm\n"
        "for i in tqdm(range(10), desc='work'):\n"
        "    time.sleep(0.05 + 0.06 * rank)\n"
        "    if i == 5: print('half')"
    )
    [bar] = [line for line in cell.text.splitlines() if "work" in line]
    assert bar.startswith("[0-2] work: 100%")


def test_a_flood_stays_under_jupyters_limit_and_says_so(nb):
    text = nb.run("%%cluster --ranks 0\nfor i in range(10_000): print(f'{i:0999}')").text
    assert "came too fast to show" in text
    assert len(text) < 10_000_000


def test_an_error_shows_the_ranks_traceback_alone(nb):
    code = "%%cluster\nx = torch.ones(1)\nif rank == 1:\n    x.nope\ndist.all_reduce(x)"
    text = nb.run(code, "error").text
    assert text.startswith("CellFailed: On rank 1:\nTraceback")
    assert "line 4, in <module>\n    x.nope" in text
    assert "clustersession" not in text


def test_an_interrupt_frees_the_ranks(nb):
    cell = nb.begin("%%cluster\nprint('in')\ntime.sleep(600) if rank else dist.barrier()")
    nb.read_until(cell, "[0-2] in")
    nb.manager.interrupt_kernel()
    assert nb.finish(cell).text == "[0-2] in\nKeyboardInterrupt\n"
    after = nb.run("%%cluster\nx = torch.tensor(100); dist.all_reduce(x); x.item()")
    assert after.text == "[0-2] 300\n"


def test_push_and_pull(nb, trio):
    write("beside.py", "def triple(x): return 3 * x")
    nb.run("import beside\nclass Box: size = 2\ndef grow(x): return beside.triple(x) + Box.size")
    nb.run("box = Box()\n%cluster push grow box")
    nb.run("%%cluster\nresult = torch.tensor(grow(rank) * box.size)")
    nb.run("%cluster pull result\n%cluster pull every=result.item() --ranks all")
    nb.run("%cluster pull last=result --rank 2")
    assert nb.run("result, every, last").text == "(tensor(4), [4, 10, 16], tensor(16))\n"
    assert "NameError" in nb.run("%cluster pull nothing", "error").text


def test_pull_reads_python_as_python(nb):
    nb.run("%%cluster\nd = {'1': 'text', 1: 'number', 'a #b': rank}; n = 4")
    nb.run("""%cluster pull v=d["1"]  # it's the text""")
    nb.run(
        """k = 1\n%cluster pull n, w = d['a #b'] + 10 --rank 2 f=f"{n}!" e={k: 1 for k in 'a'}"""
    )
    nb.run("%cluster pull a=d[$k] b=d[{k}] -r {k}")
    shown = "('text', 4, 12, '4!', {'a': 1}, 'number', 'number')\n"
    assert nb.run("v, n, w, f, e, a, b").text == shown


def test_a_loops_model_is_pulled_while_it_runs_or_pauses_and_afterwards(nb):
    nb.run(f"%%cluster --background\n{LOOP}")
    nb.run("job = _\njob.wait_for(step=1)\n%cluster pull running=loop.model\n%cluster pause")
    nb.run("%cluster pull paused=loop.model ranks=loop.rank --ranks 1-2")
    code = """{"1": "a b", 1: 2}["1"] + f"{rank}"  # why"""
    assert "[1] 'a b1'\n" in nb.run(f"%cluster eval {code}").text
    number = int(nb.run("len(In)").text)
    assert f'"<cell {number}>", line 2' in nb.run("%%cluster --live\n1 / 0", "error").text
    assert "[2] 3" in nb.run('more = 1\n%cluster eval "rank + {more}" --timeout 5m').text
    nb.run("%cluster eval loop.stop()\n%cluster resume\njob.wait()\n%cluster pull last=loop.model")
    nb.run("import torch\nassert ranks == [1, 2] and not running.weight.equal(torch.zeros(1, 2))")
    nb.run("assert paused[0](torch.ones(2)).equal(last(torch.ones(2)))")


def test_attach_passes_over_pushes_and_pulls(nb):
    nb.run("%%cluster\nprint('the work')")
    nb.run("%cluster pull nothing", "error")
    for line in ("%cluster attach", "%cluster attach --follow"):
        text = nb.run(line).text
        assert "the work" in text
        assert "NameError" not in text
    nb.run("%cluster run --no-python echo a job\n%cluster pull rank")
    assert "a job" in nb.run("%cluster attach").text


def test_to_stop_following_cancels_nothing_and_leaves_nothing_behind(nb, trio):
    job = trio.run(["sh", "-c", "echo here; sleep 600"])
    cell = nb.begin("%cluster attach --follow")
    nb.read_until(cell, "here")
    nb.manager.interrupt_kernel()
    assert nb.finish(cell).text.endswith("Stopped following. Nothing was cancelled.\n")
    assert "attempt 1" in cell.text
    assert {output.get("name") for output in cell.outputs} == {"stdout", None}  # none on red
    assert job.state == "running"
    assert nb.run("%cluster logs -n 1").shown("text/html") == []


def test_tracebacks_have_the_notebooks_cell_numbers(nb):
    number = int(nb.run("len(In)").text)
    nb.run("%%cluster\ndef fail():\n    1 / 0")
    text = nb.run("%%cluster\nfail()", "error").text
    assert f'"<cell {number + 1}>", line 2' in text
    assert f'"<cell {number}>", line 3, in fail\n    1 / 0' in text


def test_a_breakpoint_prompts_in_the_notebook(nb):
    code = "%%cluster\nx = rank * 11\nif rank == 2: breakpoint()\ndist.barrier()\nx"
    cell = nb.run(code, answers=["p x + 1", "x = 5", "c"])
    assert cell.prompts == ["[2] (Pdb) "] * 3
    assert "[2] 23\n" in cell.text
    assert cell.text.endswith("[0] 0\n[1] 11\n[2] 5\n")
    nb.run("%%cluster\ndef fail(secret): 1 / 0\nfail(rank * 7)", "error")
    post_mortem = nb.run("%%cluster --ranks 1\nimport pdb; pdb.pm()", answers=["p secret", "c"])
    assert "[1] 7\n" in post_mortem.text
    assert "BdbQuit" in nb.run(code, "error").text  # where nobody can be asked


def test_a_restart_of_the_kernel_leaves_a_cell_running(nb, tmp_path, trio):
    wait = "while not __import__('os').path.exists('go'): time.sleep(0.01)"
    nb.read_until(nb.begin(f"%%cluster\nprint('before')\n{wait}\nx = 1"), "before")
    nb.restart()
    assert "[0-2] before" in nb.run("%cluster attach warm").text
    Path("go").touch()
    assert trio.execute("x") == [1] * 3
    assert trio.ranks().job.tolist() == [0] * 3


def test_a_sweep_its_table_and_a_breakpoint_reach_the_notebook(nb):
    write("fit.py", "import sys, clustersession as cs\ncs.report(0, loss=float(sys.argv[2]))")
    nb.run("runs = %cluster sweep --grid --lr=3,4 fit.py\ntable = %cluster history")
    assert "[3.0, 4.0]" in nb.run("table[table.job >= runs[0].id].loss.tolist()").text
    write("stops.py", "x = 6\nbreakpoint()\nprint('x is', x)")
    ran = nb.run("%cluster run --nodes 1 stops.py", answers=["p x * 7", "x = 5", "c"])
    assert ran.prompts == ["(Pdb) "] * 3
    assert ("42\n" in ran.text, "x is 5" in ran.text) == (True, True)
