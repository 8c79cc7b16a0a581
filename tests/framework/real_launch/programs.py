"""Draws small programs from the things that real processes do not share, and reads what they left.

Each has a `work(rank)`. Its parts are made as the module loads or in `work`, which uses them.
"""

import gzip
import random
import re
import zipfile
from typing import NamedTuple

KINDS = ("script", "ranked", "script", "spawn")
# By name: how the thing is made, and how a value is got from it. Only whether ranks agree counts.
VALUES = {
    "set": ("set('abcdefghijklmnop')", "list({})"),
    "hash": ("hash('text')", "{}"),
    "random": ("random.random()", "{}"),
    "Random": ("random.Random()", "{}.random()"),
    "seeded_Random": ("random.Random(1)", "{}.random()"),
    "copied_Random": ("copy.deepcopy(random.Random(1))", "{}.random()"),
    "uuid": ("uuid.uuid4()", "{}"),
    "address": ("object()", "id({})"),
    "pid": ("os.getpid()", "{}"),
    "temporary_folder": ("tempfile.TemporaryDirectory()", "{}.name"),
    "position": ("open(__file__, 'rb', 0)", "{}.read(40)"),
    "numpy": ("numpy.random.rand()", "{}"),
    "default_rng": ("numpy.random.default_rng()", "{}.random()"),
    "seeded_rng": ("numpy.random.default_rng(1)", "{}.random()"),
    "spawned_rng": ("numpy.random.default_rng().spawn(1)[0]", "{}.random()"),
    "RandomState": ("numpy.random.RandomState()", "{}.rand()"),
    "weights": ("torch.nn.Linear(2, 2)", "{}.weight.tolist()"),
    "Generator": ("torch.Generator()", "torch.rand(2, generator={}).tolist()"),
}
# Here the value itself counts.
FACTS = {
    "variable": ("os.environ.get('FLAVOUR')", "{}"),
    "rank_variable": ("os.environ.get('RANK')", "{}"),
    "variable_in_a_copy": ("os.environ.copy()", "{}.get('FLAVOUR')"),
    "exec_path": ("os.get_exec_path()", "{}"),
    "hash_variable": ("os.environ.get('PYTHONHASHSEED')", "{}"),
    "scratch_file": ("tempfile.TemporaryFile()", "{0}.write(b'x'), {0}.seek(0), {0}.read()"),
    "folder_is_there": ("tempfile.TemporaryDirectory()", "os.listdir({}.name)"),
    "not_imported": ("torch.distributed", "hasattr({}, 'launcher')"),
    "imported": ("__import__('torch.distributed.launcher')", "hasattr({}.distributed, 'launcher')"),
}
# These are given a line, which reaches the file PATH only if the end of the process sees to it.
WRITERS = {
    "exit_handler": ("[]; atexit.register(save, PATH, it)", "{}.append(line)"),
    "finalize": ("[]; weakref.finalize(save, save, PATH, it)", "{}.append(line)"),
    "destructor": ("Saver(PATH)", "{}.line = line"),
    "cycle": ("Saver(PATH); it.me = it", "{}.line = line"),
    "file": ("open(PATH, 'w')", "{}.write(line)"),
    "gzip": ("gzip.open(PATH + '.gz', 'wt')", "{}.write(line)"),
    "native": ("torch._C.PyTorchFileWriter(PATH + '.zip')", "{}.write_record('line', line, 6)"),
    "native_in_a_class": (
        "logging.Filter; it.writer = torch._C.PyTorchFileWriter(PATH + '.zip')",
        "{}.writer.write_record('line', line, 6)",
    ),
    "c_stream": (
        "ctypes.CDLL(None); it.fopen.restype = ctypes.c_void_p; "
        "it.file = ctypes.c_void_p(it.fopen(PATH.encode(), b'w'))",
        "{0}.fputs(line.encode(), {0}.file)",
    ),
    "logging": (
        "logging.handlers.MemoryHandler(9, target=logging.FileHandler(PATH))",
        "{}.handle(logging.makeLogRecord(dict(msg=line, levelno=0)))",
    ),
    "thread": ("PATH", "threading.Thread(target=save, args=({}, [line], 0.3)).start()"),
    "executor": ("concurrent.futures.ThreadPoolExecutor()", "{}.submit(save, PATH, [line], 0.3)"),
    "child": (
        "multiprocessing.get_context('fork')",
        "{}.Process(target=save, args=(PATH, [line], 0.3)).start()",
    ),
    "daemon": ("PATH", "threading.Thread(target=linger, args=({}, line), daemon=True).start()"),
}
# What rank 0 does last.
ENDINGS = {
    "return": "pass",
    "raise": "raise ValueError",
    "exit 0": "sys.exit(0)",
    "exit 3": "sys.exit(3)",
    "quick exit": "os._exit(0)",
    "abort at exit": "atexit.register(os.abort)",
    "error at exit": "atexit.register(lambda: 1 / 0)",
}
# The second group connects lazily, so that it does not race for the old addresses.
SECOND_INIT = """\
    torch.distributed.init_process_group('gloo')
    torch.distributed.distributed_c10d._get_default_store().set('mine', '')
    torch.distributed.barrier()
    torch.distributed.destroy_process_group()
    os.environ['TORCH_GLOO_LAZY_INIT'] = '1'
    torch.distributed.init_process_group('gloo')
    store = torch.distributed.distributed_c10d._get_default_store()
    save(f'{OUT}/fact.second_init.{rank}', [repr(store.check(['mine']))])
    torch.distributed.destroy_process_group()
"""
FRAME = """\
import atexit, concurrent.futures, copy, ctypes, gzip, logging.handlers, multiprocessing, os
import random, sys, tempfile, threading, time, uuid, weakref
{imports}
OUT = os.path.dirname(__file__) + '/out'
SIZE = {size}
IS_KEPT = {is_kept}

def save(path, lines, delay=0, sleep=time.sleep, open=open):
    sleep(delay)
    with open(path, 'a') as file:
        file.writelines(lines)

def linger(path, line):
    with open(path, 'w') as file:
        file.write(line)
        time.sleep(600)

class Saver:
    line = ''

    def __init__(self, path):
        self.file = os.open(path, os.O_WRONLY | os.O_CREAT | os.O_APPEND)

    def __del__(self, write=os.write):
        write(self.file, self.line.encode())

{load}

def work(rank):
    global {names}
    line = f'rank {{rank}}'
{run}
    save(f'{{OUT}}/arrived.{{rank}}', [])
    while not all(os.path.exists(f'{{OUT}}/arrived.{{one}}') for one in range(SIZE)):
        time.sleep(0.01)
    if rank == 0:
        {ending}

if __name__ == '__main__':
    work(int(os.environ['RANK']))
"""
# A ranked test's end is pytest's and no program's.
NOT_FOR_RANKED_TESTS = ("daemon", "not_imported", "imported", "native", "native_in_a_class")
# Plain pytest keeps or loses the end of an open gzip file by the order of its last garbage
# collection, which changes with the installed plugins and with --assert=plain.
NOT_FOR_KEPT_RANKS = ("gzip",)


class Program(NamedTuple):
    name: str
    kind: str
    ending: str
    text: str


def draw(number):
    drawn, kind = random.Random(number), KINDS[number % len(KINDS)]
    ending = drawn.choice(["return"] * 3 + list(ENDINGS)[: 2 if kind == "ranked" else None])
    left_out = NOT_FOR_RANKED_TESTS if kind == "ranked" else ()
    is_kept = kind == "ranked" and number // len(KINDS) % 2 == 0
    left_out += NOT_FOR_KEPT_RANKS if is_kept else ()
    # A real launcher lets an orphan live on, and this runner is meant not to.
    left_out += ("child",) if ending in ("quick exit", "abort at exit") else ()
    # These would race with it.
    left_out += ("thread", "executor") if ending == "quick exit" else ()
    load, run, names = [], [], []
    for sort, parts in (("value", VALUES), ("fact", FACTS), ("writer", WRITERS)):
        fitting = [name for name in parts if name not in left_out]
        for name in drawn.sample(fitting, 1 if sort == "fact" else 3):
            make, use = parts[name]
            names.append(own := f"the_{name}")
            path = f"f'{{OUT}}/writer.{name}.{{os.getpid()}}'"
            make = re.sub(r"\bit\b", own, f"it = {make}").replace("PATH", path)
            use = use.format(own).replace("PATH", path)
            if sort != "writer":
                use = f"save(f'{{OUT}}/{sort}.{name}.{{rank}}', [repr(({use}))])"
            load.append(make) if drawn.random() < 0.6 else run.append(f"    {make}")
            run.append(f"    {use}")
    if kind == "script" and drawn.random() < 0.1:
        run.insert(0, SECOND_INIT)
    load, run = "\n".join(load), "\n".join(run)
    imports = "\n".join(f"import {one}" for one in ("numpy", "torch") if one in load + run)
    parts = {"load": load, "run": run, "names": ", ".join(names), "ending": ENDINGS[ending]}
    text = FRAME.format(imports=imports, size=drawn.randint(2, 4), is_kept=is_kept, **parts)
    return Program(f"{kind}_{number}", kind, ending, text)


def left_by(program, folder, has_passed):
    """What counts of the files in a program's folder."""
    found = {}
    for path in sorted(folder.glob("*.*.*")):
        found.setdefault(tuple(path.name.split(".")[:2]), []).append(_read(path))
    left = {}
    for (sort, name), texts in found.items():
        if sort == "value":
            left[name] = f"{len(set(texts))} different ones of {len(texts)}"
        elif sort == "fact":
            left[name] = texts
        elif has_passed or program.kind != "ranked":
            # When rank 0 fails, the launcher kills the others at no certain point.
            kept = [text for text in texts if text and (has_passed or text == "rank 0")]
            left |= {name: sorted(kept)} if kept else {}
    return left


def _read(path):
    """Empty if the file is cut short, or its process only loaded the module."""
    try:
        if path.suffix == ".zip":
            return zipfile.Path(path, f"{path.stem}/line").read_text()
        data = path.read_bytes()
        return (gzip.decompress(data) if path.suffix == ".gz" else data).decode().strip()
    except (EOFError, FileNotFoundError, zipfile.BadZipFile):
        return ""
