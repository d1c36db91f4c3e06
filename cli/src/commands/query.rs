//! `forge query`, `forge graph` and `forge affected`.

use std::collections::BTreeSet;
use std::sync::Arc;

use forge_cache::Store;
use forge_engine::{ExecutionRecord, Knowledge, Problem, World};
use forge_rules::{Catalogue, Declared, Request};
use serde_json::json;

use super::answer;
use crate::arguments::{GraphFormat, Query, Selected, Targets};
use crate::caches::Caches;
use crate::history::History;
use crate::report::Report;
use crate::request::request;
use crate::session::{Goal, Session, affected};
use crate::settings::Settings;

fn select(targets: &Targets, settings: &Settings) -> Result<(Arc<Store>, Catalogue, BTreeSet<String>), Problem> {
    let store = Caches::new(settings, &targets.common)?.open()?;
    let request = Request {
        tags: targets.tags.clone().unwrap_or_default(),
        ..request(settings, &targets.common, &targets.patterns)?
    };
    let mut catalogue = Catalogue::new(&World::new(store.clone(), settings.workspace()), &request)?;
    catalogue.select(&request).map(|labels| (store, catalogue, labels))
}

fn declared(catalogue: &mut Catalogue, labels: BTreeSet<String>) -> Result<Vec<Declared>, Problem> {
    labels.iter().map(|label| catalogue.get(label).cloned()).collect()
}

pub fn query(asked: &Query, settings: &Settings) -> Result<(), Problem> {
    let (store, mut catalogue, mut labels) = select(&asked.targets, settings)?;
    if asked.deps || asked.reads.is_some() {
        labels = catalogue.closure(labels)?;
    } else if asked.rdeps {
        let mut users = BTreeSet::new();
        for label in catalogue.everything()? {
            users.extend((!catalogue.closure([label.clone()])?.is_disjoint(&labels)).then_some(label));
        }
        labels = users;
    }
    let mut targets = declared(&mut catalogue, labels)?;
    targets.retain(|it| asked.kind.as_ref().is_none_or(|kind| it.kind == *kind || (kind == "test" && it.is_test)));
    let Some(file) = asked.reads.as_ref().map(|file| settings.path_in_view(file)) else {
        match asked.json {
            true => answer(format_args!("{:#}", json!({"version": 1, "targets": targets}))),
            false => targets.iter().for_each(|target| answer(&target.label)),
        }
        return Ok(());
    };
    let history = History::load(&store, settings)?;
    if history.actions.is_empty() {
        return Err(
            Problem::input("nothing has been built in this checkout").hint("only a build shows who reads a file")
        );
    }
    let labels = BTreeSet::from_iter(targets.iter().map(|target| &target.label));
    let has_read = |record| {
        ExecutionRecord::load(&store, &record)?
            .questions(&store)
            .map(|all| all.contains(&(file.clone(), Knowledge::Content)))
    };
    let readers = history
        .actions
        .values()
        .filter(|past| labels.contains(&past.info.target) && past.record.and_then(has_read) == Some(true));
    let mut readers = Vec::from_iter(readers.map(|past| &past.info));
    readers.sort_by_key(|info| info.to_string());
    match asked.json {
        true => answer(format_args!("{:#}", json!({"version": 1, "actions": readers}))),
        false => readers.into_iter().for_each(answer),
    }
    Ok(())
}

pub fn graph(format: GraphFormat, targets: &Targets, settings: &Settings) -> Result<(), Problem> {
    let (_, mut catalogue, labels) = select(targets, settings)?;
    let targets = catalogue.closure(labels).and_then(|labels| declared(&mut catalogue, labels))?;
    let number = |label: &String| targets.partition_point(|other| other.label < *label);
    let edges = targets.iter().enumerate().flat_map(|(from, it)| it.deps.iter().map(move |to| (from, number(to))));
    match format {
        GraphFormat::Dot => {
            answer("digraph forge {\n  rankdir=LR;\n  node [shape=box];");
            for (number, Declared { label, kind, .. }) in targets.iter().enumerate() {
                answer(format_args!(
                    "  n{number} [label=\"{}\\n{kind}\"];",
                    label.replace('\\', "\\\\").replace('"', "\\\"")
                ));
            }
            edges.for_each(|(from, to)| answer(format_args!("  n{from} -> n{to};")));
            answer("}");
        }
        GraphFormat::Mermaid => {
            answer("flowchart LR");
            let quote = |c: char| if "\"#<>&`".contains(c) { format!("#{};", u32::from(c)) } else { c.into() };
            for (number, Declared { label, kind, .. }) in targets.iter().enumerate() {
                answer(format_args!("  n{number}[\"{}<br>{kind}\"]", String::from_iter(label.chars().map(quote))));
            }
            edges.for_each(|(from, to)| answer(format_args!("  n{from} --> n{to}")));
        }
    }
    Ok(())
}

pub fn affected(since: &str, selected: &Selected, settings: &Settings) -> u8 {
    let Selected { patterns, options } = selected;
    let mut report = Report::new(Some(&settings.root));
    let labels = Session::new(Goal::Test, patterns, options, settings)
        .and_then(|session| session.caches.with_store(&mut report, |store, _| affected::since(since, &session, store)));
    report.close(None, labels.map(|labels| labels.into_iter().for_each(answer)))
}
