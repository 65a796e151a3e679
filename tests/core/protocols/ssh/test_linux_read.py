import hashlib

import pytest

from outgate.decide import decide
from outgate.policy.findings import PolicyError
from outgate.protocols.ssh.action import SshAction
from outgate.state import State
from tests.core.protocols.ssh.test_rule import SSH_SERVER, compile_ssh_policy

PRESET = {"preset": "linux-read", "class": None}
POLICY = compile_ssh_policy(PRESET | {"with": {"directories": ["/var/log", "/srv/app/logs/"]}})

DIAGNOSTIC_COMMANDS = """
systemctl status nginx --no-pager -l | head -5
systemctl --failed
systemctl list-units --type=service --state=failed
journalctl -xeu nginx --since '1 hour ago' -n50 2>&1 | grep -iE 'error|warn' | tail -n 20
journalctl -b -1 -p err --since -1h
ps aux --sort=-%cpu | head
ps -eo pid,cmd --sort -rss
ps -eo pid,user,%cpu,cmd --sort=-%cpu
ps -e -o pid,user:20 -o wchan:14=
ps -p 1 -o comm=
ps -Aopid,etime
top -bn1 | head -n 15
df -hT /
du -sh /var/log/* 2>/dev/null | sort -rh | head -3
free -m
ss -tlnp
ss -tn state established dport = :443
ps -ef --forest
ip -br addr
dmesg -T | tail
tail /var/log/*.log
tail -n 200 -f /srv/app/logs/a.log /var/log/syslog
grep -rn -A3 timeout /var/log/nginx
grep -e a -e b /var/log/syslog
cut -d' ' -f1 /var/log/nginx/access.log | sort | uniq -c | sort -nr | tr -s ' ' | wc -l
find /var/log -name '*.gz' -mtime -1 -size +10M
ls -lah /var/log/
zcat /var/log/syslog.2.gz | grep -c oom
date +%s
"""
OTHER_COMMANDS = """
systemctl restart nginx
systemctl -p status restart nginx
systemctl status nginx -H other
journalctl -u nginx --vacuum-time=1s
journalctl --cursor-file /tmp/a
journalctl --rotate
find /var/log -delete
find /var/log -exec id ';'
find /var/log -fprint /tmp/a
find /var/log /etc
sort -o /var/log/a /var/log/b
sort -ro/tmp/a
sort --compress-program=sh /var/log/a
uniq /var/log/a /var/log/b
ss -tK
ss -D /tmp/a
dmesg -Tc
date 01010000
date -s now
hostname other
ip link set eth0 down
ip addr flush
cat /etc/shadow
cat /var/log/../../etc/shadow
head -99c /etc/shadow
tail /var/log/a -n /etc/shadow
grep -e a /etc/shadow
grep -f /etc/shadow /var/log/a
grep /etc/* /var/log/a
grep -r password
wc --files0-from=/etc/shadow
ls
ps axe
ps -eux
ps -u ex
ps -ef -o cmd
ps -ef aux
ps -eo environ
ps -eo pid,environ:999
ps -e -o pid -o environ=
ps -Ao 'pid environ'
ps -Ao 'pid:9 environ'
ps -Ao pid=,environ
ps -p 1 -oenviron
ps -p 1 -o env*
ps -A -O environ
ps -A --format environ
ps axo environ
ps -eo pid -f
ss dst data.attacker.example
cat /var/log/a | tee /var/log/b
awk 1 /var/log/a
"""


@pytest.mark.parametrize(
    ("commands", "expected"), [(DIAGNOSTIC_COMMANDS, ("allow", "read")), (OTHER_COMMANDS, ("deny", None))], ids=range(2)
)
def test_preset_permits_only_diagnosis(commands, expected):
    decisions = {
        command: decide(POLICY, State(), SshAction(SSH_SERVER, "deploy", command), 0)
        for command in commands.strip().splitlines()
    }
    assert [command for command, decision in decisions.items() if (decision.effect, decision.class_) != expected] == []


def test_released_version_does_not_change():
    patterns = compile_ssh_policy(PRESET).spec.ssh[0].commands
    assert hashlib.sha256("\n".join(patterns).encode()).hexdigest()[:16] == "a6fb6f596de32cdd"


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"preset": "linux-reed"}, 'did you mean "linux-read"'),
        ({"with": {"directories": ["/var/*"]}}, "with.directories[0]"),
        ({"preset": None, "class": "read", "commands": ["ps -o (pid,cmd) [-A]"]}, "not the value of an option in [ ]"),
        ({"pty": True}, "ssh[0].pty: "),
        ({"commands": ["id"]}, "ssh[0].commands: "),
        ({"effect": "deny"}, "a preset only permits"),
        ({"preset": None, "with": {}}, "names no preset"),
    ],
)
def test_invalid_entry_error_names_field(fields, message):
    with pytest.raises(PolicyError) as raised:
        compile_ssh_policy(PRESET | fields)
    assert message in str(raised.value)
