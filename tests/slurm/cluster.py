"""A private Slurm cluster of two nodes on loopback, with its own munge."""

import getpass
import os
import re
import socket
import subprocess
import sys
from contextlib import ExitStack, contextmanager

from tests.training.runs import CPU_ENV, ROOT, free_port, wait_until

PROGRAMS = "munged", "slurmctld", "slurmd", "sbatch"
PATH = f"{os.environ['PATH']}:/usr/sbin"

CONFIG = """\
ClusterName=test
SlurmctldHost={host}(127.0.0.1)
SlurmctldPort={ports[0]}
SlurmUser={user}
SlurmdUser={user}
AuthInfo=socket={home}/munge,cred_expire=10
CommunicationParameters=NoCtldInAddrAny,NoInAddrAny
StateSaveLocation={home}
SlurmdSpoolDir={home}/spool-%n
SlurmctldPidFile={home}/slurmctld.pid
SlurmdPidFile={home}/slurmd-%n.pid
MailProg=/bin/true
# linuxproc would signal every descendant itself, and so pass scripts that fail on real clusters.
ProctrackType=proctrack/pgid
TaskPlugin=task/none
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU
SchedulerParameters=batch_sched_delay=0,sched_interval=1,bf_interval=1
SlurmdParameters=config_overrides
ReturnToService=2
KillWait=120
GresTypes=gpu
NodeName={host} NodeAddr=127.0.0.1 Port={ports[1]} CPUs=8 Gres=gpu:1
NodeName=second NodeHostname={host} NodeAddr=127.0.0.1 Port={ports[2]} CPUs=8 Gres=gpu:1
PartitionName=all Nodes=ALL Default=YES
"""


class Cluster:
    def __init__(self, home):
        inherited = {k: v for k, v in os.environ.items() if not k.startswith(("SLURM", "SBATCH"))}
        self.env = inherited | CPU_ENV | {"PATH": PATH, "SLURM_CONF": str(home / "slurm.conf")}
        self.env |= {"M2M_PYTHON": sys.executable, "PYTHONPATH": str(ROOT)}

    def run(self, *command, cwd=None, **env):
        done = subprocess.run(command, cwd=cwd, env=self.env | env, capture_output=True, text=True)
        assert done.returncode == 0, done.stderr
        return done.stdout

    def submit(self, folder, options, script, *arguments, **env):
        command = "sbatch", "--parsable", *options, ROOT / "slurm" / script, *arguments
        return self.run(*command, cwd=folder, MASTER_PORT=str(free_port()), **env).strip()

    def wait_for(self, job):
        """The ended job's fields."""
        wait_until(lambda: not self.run("squeue", "--noheader", f"--jobs={job}"))
        return dict(re.findall(r"(\w+)=(\S*)", self.run("scontrol", "show", "job", job)))

    def drain(self):
        self.run("scancel", "--partition=all")
        wait_until(lambda: not self.run("squeue", "--noheader"))


@contextmanager
def start_cluster(home):
    host = socket.gethostname().partition(".")[0]
    ports = [free_port() for _ in range(3)]
    config = CONFIG.format(host=host, ports=ports, user=getpass.getuser(), home=home)
    (home / "slurm.conf").write_text(config)
    # Without the flag, Slurm would replace the empty CUDA_VISIBLE_DEVICES that asks for CPUs.
    (home / "gres.conf").write_text("Name=gpu File=/dev/null Flags=no_gpu_env\n")
    (home / "key").touch(0o600)
    (home / "key").write_bytes(os.urandom(128))
    cluster = Cluster(home)

    with ExitStack() as stack:
        log = stack.enter_context((home / "daemons.log").open("w"))

        def start(*command):
            daemon = subprocess.Popen(command, env=cluster.env, stdout=log, stderr=log)
            stack.enter_context(daemon)
            stack.callback(daemon.terminate)

        files = {"socket": "munge", "key-file": "key", "pid-file": "pid", "seed-file": "seed"}
        start("munged", "--foreground", *(f"--{k}={home / name}" for k, name in files.items()))
        wait_until((home / "munge").exists)
        start("slurmctld", "-D")
        start("slurmd", "-D", "-N", host)
        start("slurmd", "-D", "-N", "second")
        wait_until(lambda: cluster.run("sinfo", "--noheader", "--format=%D %T").strip() == "2 idle")
        yield cluster
