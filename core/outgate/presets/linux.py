"""The SSH preset `linux-read`: diagnosis with GNU coreutils, procps, util-linux, iproute2 and systemd.

Each program has an allowlist of options, none of which writes, changes the system, names another host or runs a
program. The comments name what each list omits for that reason. `awk`, `sed`, `less` and `xargs` are absent because an
operand can be a program.
"""

from collections.abc import Iterator
from typing import Annotated

from msgspec import Meta

from outgate.model.base import Model, constrain_format

Directory = Annotated[
    str,
    constrain_format(
        r"^(/[A-Za-z0-9_+@-][A-Za-z0-9._+@-]*)+/?$", 256, "an absolute path with no wildcard, as in /var/log"
    ),
]


def _format_options(flags: str = "", valued: str = "") -> str:
    """Return a group's alternatives. Both arguments are space-separated, and `-ab` is `-a` and `-b`."""

    def expand_names(text: str) -> Iterator[str]:
        for name in text.split():
            is_cluster = name.startswith("-") and not name.startswith("--")
            yield from (f"-{letter}" for letter in name[1:]) if is_cluster else (name,)

    return "|".join([*expand_names(flags), *(f"{name} *" for name in expand_names(valued))])


_COUNT = "-0123456789"
# Not -H, -M, --root or --image.
_SYSTEMCTL = _format_options(
    "-alq --all --full --quiet --failed --no-pager --no-legend --plain --value --reverse",
    "-nopt --lines --output --property --type --state",
)
_SYSTEMCTL_VERBS = (
    "status show cat is-active is-enabled is-failed is-system-running list-units list-unit-files list-timers "
    "list-sockets list-jobs list-dependencies"
)
# Not --vacuum-*, --rotate, --flush, --sync, --cursor-file, --setup-keys, --update-catalog, --file, -D or -M.
_JOURNALCTL = _format_options(
    f"-abefklnqrx {_COUNT} --all --boot --follow --dmesg --quiet --reverse --catalog --pager-end --no-pager "
    "--no-hostname --utc --list-boots --disk-usage --system",
    "-bgnoptuSU --boot --grep --lines --output --priority --identifier --unit --since --until --output-fields",
)
# Not environ, which newer releases of procps have.
_PS_COLUMNS = (
    "%cpu,%mem,args,blocked,bsdstart,bsdtime,c,caught,cgname,cgroup,class,cls,cmd,comm,command,cputime,cputimes,drs,"
    "egid,egroup,etime,etimes,euid,euser,exe,f,flags,fname,gid,group,ignored,label,lstart,lwp,maj_flt,majflt,min_flt,"
    "minflt,ni,nice,nlwp,oom,oomadj,pcpu,pending,pgid,pgrp,pid,pmem,policy,ppid,pri,priority,psr,pss,rgid,rgroup,rss,"
    "rssize,rsz,rtprio,ruid,ruser,s,sess,session,sid,size,slice,spid,start,start_time,stat,state,stime,sz,tgid,thcount,"
    "tid,time,times,tname,tpgid,trs,tt,tty,ucmd,ucomm,uid,uname,unit,user,uss,vsize,vsz,wchan"
)
# If ps cannot parse its arguments, it parses them again in BSD syntax, where e prints each process's environment. So -e
# appears only in combinations that always parse. Elsewhere, -A selects the same processes. Not -u, whose
# value BSD syntax reads as more options.
_PS_LAYOUT = f"{_format_options('-w --forest --no-headers', '--sort')}|--sort -*|-o ({_PS_COLUMNS})"
_PS_FORMS = (
    f"[-e|{_PS_LAYOUT}]",
    *(f"{form} [-w|--no-headers|--forest|--sort *|--sort -*]" for form in ("-ef", "-eF")),
    *("-eLf", "-efH", "-efww"),
    f"[{_format_options('-AfFHlLT aux auxf auxw auxww ax axf axu faux', '-CpU --pid --ppid')}|{_PS_LAYOUT}]",
)
# ss resolves a host name in a filter, which would send that text to a name server.
_SS_FILTER = "state all connected established listening time-wait close-wait syn-sent syn-recv sport dport = :*"
_SYSTEM_COMMANDS = {
    "journalctl": f"{_JOURNALCTL}|--since -*|--until -*|-S -*|-U -*|*",
    "pgrep": _format_options("-acflnox *", "-uP"),
    # Without -b, top exits, since the preset permits no terminal.
    "top": _format_options("-bcHi", "-dnopu"),
    "uptime": _format_options("-ps"),
    "free": _format_options("-bghkmtw"),
    "vmstat": _format_options("-adstw *", "-S"),
    "nproc": "--all",
    "lscpu": "-e",
    "uname": _format_options("-amnrsv"),
    # An operand would set the host name or the clock.
    "hostname": _format_options("-fIs"),
    "date": _format_options("-uR --utc +*"),
    "id": _format_options("-gGnu *"),
    "whoami": "--version",
    "who": _format_options("-abr"),
    # Not -c, -C, -D, -E, -n or -F.
    "dmesg": _format_options("-kTtx --ctime", "-l --level --since --until"),
    # Not --sync.
    "df": _format_options("-ahHiklmPT --total --human-readable --inodes *", "-tx"),
    "lsblk": _format_options("-abdflp", "-o"),
    "findmnt": _format_options("-Dln *", "-otT"),
    # Not -K, which closes sockets, -D, which writes a file, -F or -N.
    "ss": _format_options(f"-46aeHilmnopstuwx {_SS_FILTER}"),
    "netstat": _format_options("-aeilnprstuwx"),
}
_IP_OBJECTS = "a addr address link neigh r route"
# Each entry has the flags, and the options that take a value. These programs read files, or else their input.
_FILTERS = {
    "cat": ("-AbnsvET", ""),
    "tac": ("", ""),
    "zcat": ("-f", ""),
    "head": (f"-qv {_COUNT}", "-cn --bytes --lines"),
    "tail": (f"-fFqv {_COUNT} --follow", "-cn --bytes --lines"),
    # Not --files0-from.
    "wc": ("-clLmw", ""),
    # Not -o, -T or --compress-program.
    "sort": ("-bfghMnrsuV", "-kt --key"),
    "cut": ("-s", "-bcdf"),
}
# Not -f, which reads any file. Without a path, -r would search the working directory.
_GREP_FLAGS = "-acEFhHiIlLnoPqsvwx --line-buffered --color=never --ignore-case --invert-match --count"
_GREP_VALUED = "-ABCm --include --exclude"
# Not -delete, -exec, -execdir, -ok, -okdir, -fls, -fprint, -fprintf, -files0-from or -follow.
_FIND = "|".join(
    [
        *(f"-{name}" for name in ("a", "o", "not", "empty", "ls", "print", "xdev")),
        *(f"-{name} *" for name in ("name", "iname", "path", "type", "user", "maxdepth", "mindepth", "newermt")),
        *(f"-{name} {value}" for name in ("mtime", "mmin", "size") for value in ("*", "-*")),
        "-printf *|'!'|'('|')'",
    ]
)
# Without a path, these would read the working directory. Not -L, which follows symbolic links.
_LISTERS = {"ls": ("-1aAdFhilnrRSt", ""), "du": ("-achkmsx", "-d --max-depth"), "stat": ("", "-c --format")}


class LinuxRead(Model, frozen=True, kw_only=True):
    directories: Annotated[tuple[Directory, ...], Meta(min_length=1, max_length=32)] = ("/var/log",)

    def generate_patterns(self) -> Iterator[str]:
        yield f"systemctl [{_SYSTEMCTL}]"
        yield from (f"systemctl [{_SYSTEMCTL}] {verb} [{_SYSTEMCTL}|*]" for verb in _SYSTEMCTL_VERBS.split())
        yield from (f"{program} [{options}]" for program, options in _SYSTEM_COMMANDS.items())
        yield from (f"ps {form}" for form in _PS_FORMS)
        yield from (f"ip [-4|-6|-br|-s] {name}{verb}" for name in _IP_OBJECTS.split() for verb in ("", " show"))
        # The second operand of uniq is a file to write.
        yield f"uniq [{_format_options('-cdiu', '-fsw')}]"
        yield "tr [-c|-d|-s|*]"
        yield from self._generate_file_patterns()

    def _generate_file_patterns(self) -> Iterator[str]:
        """An option's value comes before the operands: where getopt stops at the first, it would be read as a file."""
        globs = [f"{directory.rstrip('/')}/**" for directory in self.directories]
        paths = "|".join(globs)
        for program, (flags, valued) in _FILTERS.items():
            yield f"{program} [{_format_options(flags, valued)}] [{paths}]".replace(" []", "")
        for glob in globs:
            yield f"find {glob} [{paths}] [{_FIND}]"
            for program, (flags, valued) in _LISTERS.items():
                yield f"{program} [{_format_options(flags, valued)}] {glob} [{paths}]"
        # With -e, every operand is a file. Otherwise the first is the expression.
        grep_options = _format_options(_GREP_FLAGS, _GREP_VALUED)
        yield f"grep [{grep_options}|-e *] [{paths}]"
        yield f"grep [{grep_options}] * [{_format_options(_GREP_FLAGS)}|{paths}]"
        yield from (f"grep [{grep_options}|-r] * {glob} [{paths}]" for glob in globs)
