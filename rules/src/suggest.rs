//! Hints for a name that does not exist.

use forge_engine::Problem;

const MOST_LISTED: usize = 12;

/// Adds the nearest of the `known` names as a hint, or if none is near, some of them.
pub fn among<'a>(problem: Problem, name: &str, known: impl IntoIterator<Item = &'a str>) -> Problem {
    let mut known: Vec<_> = known.into_iter().collect();
    known.sort_unstable();
    known.dedup();
    let nearest = known.iter().map(|other| (strsim::damerau_levenshtein(name, other), other)).min();
    match nearest {
        None => problem,
        Some((distance, nearest)) if distance <= (name.len() / 3).max(2) => {
            problem.hint(format!("did you mean `{nearest}`?"))
        }
        Some(_) => {
            let listed: Vec<_> = known.iter().take(MOST_LISTED).map(|other| format!("`{other}`")).collect();
            let more = if known.len() > MOST_LISTED { " and more" } else { "" };
            problem.hint(format!("the choices are {}{more}", listed.join(", ")))
        }
    }
}
