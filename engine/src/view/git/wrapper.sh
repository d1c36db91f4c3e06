#!/bin/sh
# forge's stand-in for Git. It asks forge for the answer to a command, so that the action depends on that answer alone.

run_real_git() {
    # /forge/.git stands for a repository above the workspace, which the build folder is no part of.
    case $PWD/ in /forge/src/*) ;; *) export GIT_CEILING_DIRECTORIES="${GIT_CEILING_DIRECTORIES-/forge}" ;; esac
    # These two trust the times in the index, and the sandbox has other times.
    case " $* " in *" diff-index "* | *" diff-files "*) @GIT@ update-index -q --refresh >/dev/null 2>&1 ;; esac
    # Git refuses a hard link whose inode is not the original's, and the sandbox links to a copy.
    if [ "${1-}" = clone ]; then
        shift
        set -- clone --no-hardlinks "$@"
    fi
    exec @GIT@ "$@"
}

# forge answers without the action's own settings for Git.
case $(export -p) in *" GIT_"* | *" FORGE_REAL_GIT="*) run_real_git "$@" ;; esac
[ -e "$HOME/.gitconfig" ] && run_real_git "$@"

question=/forge/git/questions
for piece in $(printf '%s\0' "$(pwd -P)" "${TZ-}" "$@" | command -p od -An -v -tx1 | command -p tr -d ' '); do
    question=$question/$piece
done
# The toolchain may lack `od`, and a path must stay well under Linux's 4,096 bytes wherever the view is mounted.
if [ "$question" = /forge/git/questions ] || [ ${#question} -gt 2800 ]; then
    run_real_git "$@"
fi
. "$question/answer"
