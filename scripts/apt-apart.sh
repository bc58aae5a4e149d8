# Sourced by the scripts that fetch Debian's packages. apt runs with a sources list and state of its own, so the
# host's are untouched.

# usage: apt_apart FOLDER SUITE ARCHITECTURE
# Sets `apt` to the options for apt-get and apt-cache, and fetches the lists.
apt_apart() {
    declare -r work=$1 suite=$2 architecture=$3
    mkdir -p "$work"/{lists/partial,cache/archives/partial,debs,none}
    touch "$work/status"
    # The mirror that this machine uses, if it is a Debian one.
    declare mirror
    mirror=$(apt-get indextargets --format '$(REPO_URI)' 'Origin: Debian' 'Label: Debian' | sed -n 1p)
    echo "deb [arch=$architecture signed-by=/usr/share/keyrings/debian-archive-keyring.gpg]" \
        "${DEBIAN_MIRROR:-${mirror:-http://ftp.debian.org/debian}} $suite main" >"$work/sources.list"
    declare -ga apt=(-o "Dir::Etc::SourceList=$work/sources.list" -o "Dir::Etc::SourceParts=$work/none"
        -o "Dir::State::Lists=$work/lists" -o "Dir::State::Status=$work/status" -o "Dir::Cache=$work/cache"
        -o "APT::Architecture=$architecture" -o "APT::Architectures=$architecture" -o "APT::Sandbox::User=$(id -un)")
    apt-get "${apt[@]}" -qq update >&2
}
