//! `forge completions`, and the manual pages.

use std::path::Path;

use clap::CommandFactory;
use forge_engine::Problem;

use super::answer;
use crate::arguments::{CommandLine, Shell};

/// Bash ends a word at a colon, so only what follows the last one is offered.
const BASH_LABELS: &str = r#"
_forge_with_labels() {
  local word=${COMP_LINE:0:COMP_POINT} label pattern=//...
  word=${word##* }
  case $word in
    :*) pattern=:all ;;
    //*) ;;
    *) _forge "$@"; return ;;
  esac
  COMPREPLY=()
  while IFS= read -r label; do
    [[ $word == :* ]] && label=:${label##*:}
    [[ $label == "$word"* ]] || continue
    [[ $word == *:* && ${COMP_WORDBREAKS-} == *:* ]] && label=${label##*:}
    COMPREPLY+=("$label")
  done < <("${COMP_WORDS[0]}" query --offline "$pattern" 2>/dev/null)
}
complete -F _forge_with_labels -o bashdefault -o default forge"#;

const FISH_LABELS: &str = "complete -c forge -n 'not __fish_use_subcommand' -a '(forge query --offline 2>/dev/null)'";

pub fn completions(shell: Shell) -> Result<(), Problem> {
    let (start, generator, labels) = match shell {
        Shell::Bash => ("", clap_complete::Shell::Bash, BASH_LABELS),
        Shell::Zsh => ("autoload -U +X bashcompinit && bashcompinit\n", clap_complete::Shell::Bash, BASH_LABELS),
        Shell::Fish => ("", clap_complete::Shell::Fish, FISH_LABELS),
    };
    let mut script = Vec::new();
    clap_complete::generate(generator, &mut CommandLine::command(), "forge", &mut script);
    answer(format_args!("{start}{}{labels}", String::from_utf8_lossy(&script)));
    Ok(())
}

pub fn manual(folder: &Path) -> Result<(), Problem> {
    Ok(fs_err::create_dir_all(folder).and_then(|()| clap_mangen::generate_to(CommandLine::command(), folder))?)
}
