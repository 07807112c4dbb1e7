# Usage: unpack-debian.sh DIRECTORY PACKAGE...
# Unpacks Debian's packages, and the libraries that this machine lacks for them, into DIRECTORY.
# Nothing is installed, so no service starts and nothing that the machine has is replaced.
set -eu
directory=$1
shift
test ! -e "$directory/complete" || exit 0
command -v apt-get > /dev/null || { echo "cannot unpack $* without apt-get; install them and put them on PATH" >&2; exit 1; }
mkdir -p "$directory/apt/lists/partial" "$directory/apt/archives/partial"
cd "$directory/apt"
apt="apt-get -qq -o Dir::State::lists=$PWD/lists -o Dir::Cache=$PWD -o Debug::NoLocking=1 -o APT::Sandbox::User=$(id -un)"
$apt update >&2
$apt install --download-only --reinstall --no-install-recommends --yes "$@" >&2
for package in archives/*.deb; do
    dpkg-deb --extract "$package" ..
done
cd ..
rm -r apt
touch complete
