//! Applies the attributes that every rule has to the actions of a target.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use forge_engine::{Action, Info, Problem, UNLIMITED, limit_names, variables};
use forge_gpu::{Gpus, Need};

use super::expand::COMMIT;
use crate::gpu::{GpuRequest, problem_of_gpu};
use crate::loading::{AttributeValue, Target};
use crate::{TOOL_CONVENTIONS, suggest};

/// An action with no command yet.
pub(super) fn of(target: &Target, gpus: &Arc<Gpus>, commit: Option<&str>) -> Result<Action, Problem> {
    let info = Info { target: target.label.to_string(), kind: String::new(), name: String::new() };
    let mut action = Action { conventions: &TOOL_CONVENTIONS, ..Action::new(info, Vec::new()) };
    let wrong = |name: &str, problem: Problem| problem.about(&target.label).at(&target.location_of(name));

    let mut environment = BTreeMap::new();
    for (name, value) in target.entries("env") {
        match value {
            AttributeValue::Text(text)
                if !name.is_empty() && !name.contains(['=', '\0']) && variables::is_valid(text) =>
            {
                environment.insert(
                    name.clone(),
                    commit.map_or_else(|| text.clone(), |it| text.replace(&format!("$({COMMIT})"), it)),
                );
            }
            _ => {
                return Err(wrong(
                    "env",
                    Problem::input(format!("`{name}` cannot be a variable")).hint("a name has no `=`"),
                ));
            }
        }
    }
    action.environment = Arc::new(if target.env_is_of_actions { environment } else { BTreeMap::new() });

    if let Some(&AttributeValue::Number(seconds)) = target.attributes.get("timeout") {
        let invalid =
            || wrong("timeout", Problem::input("`timeout` must be above 0").hint("it is a number of seconds"));
        action.timeout = Some(Duration::from_secs(positive(seconds).ok_or_else(invalid)?));
    }
    let mut gpu_amount = None;
    for (name, value) in target.entries("resources") {
        let amount = match value {
            AttributeValue::Number(number) => positive(*number),
            AttributeValue::Text(text) if name == "memory" => bytes(text),
            _ => None,
        };
        let invalid = Problem::input(format!("that is no amount of `{name}`"))
            .hint("write {\"cpu\": 4, \"memory\": \"8G\", \"gpu\": 0.25}");
        let amount = amount.ok_or_else(|| wrong("resources", invalid));
        match name.as_str() {
            "cpu" => action.resources.cores = Some(amount?.try_into().unwrap_or(usize::MAX)),
            "gpu" => {
                gpu_amount = Some(match value {
                    AttributeValue::Fraction(share) => *share,
                    _ => amount? as f64,
                })
            }
            "memory" => action.resources.memory = Some(amount?),
            _ => {
                let unknown = Problem::input(format!("there is no resource `{name}`"));
                return Err(wrong("resources", suggest::among(unknown, name, ["cpu", "gpu", "memory"])));
            }
        }
    }
    for (name, value) in target.entries("limits") {
        let limit = resource_limit(name, value).map_err(|problem| wrong("limits", problem))?;
        action.limits.insert(name.clone(), limit);
    }
    let gpu_specs: Vec<_> = target.texts("gpu").collect();
    if gpu_amount.is_some() || !gpu_specs.is_empty() {
        let gpu_amount = gpu_amount.unwrap_or(1.0);
        let attribute = if Need::new(&gpu_specs, 1.0).is_ok() { "resources" } else { "gpu" };
        let gpu_amount = if target.has_tag("exclusive") && gpu_amount > 0.0 { gpu_amount.max(1.0) } else { gpu_amount };
        let need = Need::new(&gpu_specs, gpu_amount).map_err(|error| wrong(attribute, problem_of_gpu(error)))?;
        if let Some(value) = action.environment.get("HSA_XNACK") {
            need.check_xnack_variable(value).map_err(|error| wrong("env", problem_of_gpu(error)))?;
        }
        action.resources.device = Some(Arc::new(GpuRequest { gpus: gpus.clone(), need }));
    }
    action.resources.is_exclusive = target.has_tag("exclusive");
    action.sees_git = !matches!(target.attributes.get("git"), Some(AttributeValue::Bool(false)));
    action.cacheable = !target.has_tag("no-cache");
    action.holds_for_any_core_count = target.has_tag("any-core-count");
    action.holds_for_any_level = target.has_tag("any-cpu");
    action.shareable = !target.has_tag("no-remote");
    action.network = target.has_tag("requires-network");
    Ok(action)
}

fn resource_limit(name: &str, value: &AttributeValue) -> Result<u64, Problem> {
    if !limit_names().any(|known| known == name) {
        return Err(suggest::among(Problem::input(format!("there is no limit `{name}`")), name, limit_names()));
    }
    let limit = match value {
        AttributeValue::Number(number) => positive(*number),
        AttributeValue::Text(text) if text == "unlimited" => Some(UNLIMITED),
        AttributeValue::Text(text) => bytes(text),
        _ => None,
    };
    limit.ok_or_else(|| {
        Problem::input(format!("that is no limit on `{name}`"))
            .hint("write {\"stack\": \"64M\", \"open_files\": 10000, \"locked_memory\": \"unlimited\"}")
    })
}

fn positive(number: i64) -> Option<u64> {
    number.try_into().ok().filter(|&number| number > 0)
}

fn bytes(text: &str) -> Option<u64> {
    forge_cache::parse_size(text).filter(|bytes| *bytes > 0)
}
