# The guest runs this as root. It runs the checks as an unprivileged user, from three kinds of cgroup.
set -eu
trap 'stty -F /dev/ttyS1 raw' EXIT # stty waits until the output has been transmitted

mkswap --quiet /dev/vdc
swapon /dev/vdc
mount --mkdir /dev/vdd /opt/python
ln -s /opt/python/bin/python3 /usr/local/bin/python3
site_packages=$(python3 -c 'import site; print(site.getsitepackages()[0])')
printf '/project/%s\n' wrapper launcher controller >"$site_packages/project.pth"
cat >/usr/local/bin/acp-leash <<'SCRIPT'
#!/opt/python/bin/python3
from leash_controller.main import main
main()
SCRIPT
chmod +x /usr/local/bin/acp-leash
python3 --version

checks="/usr/local/bin/python3 -u /project/scripts/guest_run/check_limits.py"
run_as_user() {
    setpriv --reuid=user --regid=user --init-groups \
        env HOME=/home/user XDG_RUNTIME_DIR=/run/user/1000 "$@" </dev/null 2>&1
}

echo "From a user service"
run_as_user systemd-run --user --quiet --wait --pipe --unit=gateway $checks "a systemd scope" --all

echo "From an ssh session" # the same mechanism, so one check shows that it is found
run_as_user ssh-keygen -q -t ed25519 -N '' -f /home/user/.ssh/id_ed25519
run_as_user cp /home/user/.ssh/id_ed25519.pub /home/user/.ssh/authorized_keys
run_as_user ssh -q -o StrictHostKeyChecking=no localhost "$checks 'a systemd scope' --one"

echo "From a system service with a delegated cgroup"
# The `sh` does what DelegateSubgroup= does since systemd 254.
systemd-run --quiet --wait --pipe --unit=delegated --uid=user -p Delegate=yes sh -c "
    cd /sys/fs/cgroup/system.slice/delegated.service && mkdir main && echo 0 >main/cgroup.procs &&
    cd && exec $checks 'a delegated cgroup'" </dev/null 2>&1

echo "All checks passed"
