//! `forge run` for an `oci_push`, once its tests have passed.

use std::sync::atomic::Ordering;

use forge_engine::{Event, Problem, Push};
use forge_rules::problem_of;
use forge_toolchains::{Client, FetchContext, Observer, PackedImage};
use parking_lot::Mutex;

use crate::interrupt::INTERRUPTED;
use crate::report::Report;
use crate::session::Session;

/// Prints the image's name with its digest. A layer is taken from the shared cache only if the registry lacks it.
pub fn push(push: &Push, label: &str, session: &Session<'_>) -> Result<(), Problem> {
    let store = session.caches.open()?;
    let context = FetchContext {
        client: &Client::new(session.settings.site.clone(), session.options.common.offline),
        store: &store,
        observer: &Notes(Mutex::new(Report::new(None))),
        label,
        folder: session.settings.root.as_path().to_owned(),
    };
    let image = PackedImage::from_files(&store, &push.layout, label).map_err(problem_of)?;
    let digest = context.push(&image, &push.repository, &push.tags).map_err(problem_of)?;
    super::answer(format_args!("{}@{digest}", push.repository));
    Ok(())
}

struct Notes(Mutex<Report>);

impl Observer for Notes {
    fn note(&self, text: String) {
        self.0.lock().take(Event::Note(text));
    }

    fn warn(&self, text: String) {
        self.0.lock().take(Event::Warning(text));
    }

    fn progress(&self, _: &str, _: u64, _: Option<u64>) {}

    fn ended(&self, _: &str) {}

    fn wants_to_stop(&self) -> bool {
        INTERRUPTED.load(Ordering::Relaxed)
    }
}
