# Sourced: `work_in NAME` enters a fresh copy of the checkout, so that builds do not meet.
root=$(cd "$(dirname "$0")/../.." && pwd)

work_in() {
    rm -rf "$root/.matrix/$1"
    mkdir -p "$root/.matrix/$1"
    git -C "$root" ls-files -z --cached --others --exclude-standard |
        tar -C "$root" --null -cf - -T - | tar -C "$root/.matrix/$1" -xf -
    cd "$root/.matrix/$1"
}
