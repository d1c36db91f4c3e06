# Runs a configure command for a trial, and ends well in any case, since forge keeps nothing of an action that fails.
# $1 is the folder for the results, and the rest is the command.
results=$1
shift

# The user's PATH is for the project alone. Whatever is found through it counts as a tool that the build needs.
system() {
  PATH=/usr/bin:/bin "$@"
}

"$@" --trace-format=json-v1 --trace-redirect=/tmp/trace
status=$?
system mkdir -p "$results"
cd /forge/build || exit
echo $status > "$results/status"
system grep -a -e ENV -e DOWNLOAD /tmp/trace > "$results/trace"

# An external project is configured during the build, and only then says what it needs and downloads. So each is
# configured here, unless something has to be compiled for that.
if [ $status = 0 ] && system grep -q ExternalProject /tmp/trace; then
  ninja=$(system sed -n 's/^CMAKE_MAKE_PROGRAM:[A-Z]*=//p' CMakeCache.txt)
  "$ninja" -t targets all | system sed -n 's|^\([^/].*-configure\): CUSTOM_COMMAND$|\1|p' | while read -r step; do
    if "$ninja" -n "$step" | system grep -q -e '] Building ' -e '] Linking ' -e ' build step for '; then
      echo "${step##*/}" >> "$results/not-configured"
    else
      "$ninja" "$step" < /dev/null > /dev/null 2>&1
    fi
  done
fi
exit 0
