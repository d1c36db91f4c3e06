//! Pins Python packages with the pip of the toolchain that they are for: only it knows which wheels fit there.

use std::sync::Arc;

use bstr::{BString, ByteSlice};
use forge_engine::{Action, Dependency, Expanded, Graph, Layer, NodeId, Problem, Show, Sources, ViewPath, Work};
use forge_toolchains::{Source, wheels_in_report};
use url::Url;

use super::{ExternalSource, explain};

const REPORT: &str = "/forge/build/report.json";
const ASK_FOR_THE_ABI: &str = "import sysconfig; print(sysconfig.get_config_var('SOABI'))";
const PROXY_VARIABLES: [&str; 6] = ["http_proxy", "https_proxy", "no_proxy", "HTTP_PROXY", "HTTPS_PROXY", "NO_PROXY"];

/// pip's own list of certificate authorities lacks a company's, so it is given the machine's where that exists.
const RESOLVE: &str = r#"[ -s /etc/ssl/certs/ca-certificates.crt ] && export PIP_CERT=/etc/ssl/certs/ca-certificates.crt
exec python3 -m pip install --dry-run --ignore-installed --only-binary :all: --quiet --report "$0" -- "$@""#;

/// The password of a URL. A user's name with no password is a token.
fn secret_in_url(text: &str) -> Option<BString> {
    let url = Url::parse(text).ok()?;
    Some(url.password().unwrap_or(url.username())).filter(|secret| !secret.is_empty()).map(BString::from)
}

impl ExternalSource {
    /// As [`Self::pin`]. `template` runs in the toolchain.
    pub fn pin_wheels(&self, graph: &mut Graph, requirements: Vec<String>, template: Action) -> NodeId {
        let mut probe = Action { sources: Sources::Only(Arc::default()), show: Show::Never, ..template };
        (probe.info.kind, probe.info.name) = ("probe".into(), "python3".into());
        probe.arguments = ["python3", "-c", ASK_FOR_THE_ABI].map(Into::into).into();
        let (external, template, probe) = (self.clone(), probe.clone(), graph.add(Work::Run(Arc::new(probe))));

        let pin = Work::expand(move |context, node| {
            let python =
                context.output(probe)?.trim().lines().next_back().unwrap_or_default().to_str_lossy().into_owned();
            let source = Source::PipPackages { python, requirements: requirements.clone() };
            if let Some(files) =
                external.fetcher.pins.find(&external.label, &source).map_err(|it| external.blame(it))?
            {
                external.pinned.get_or_init(|| (source, files));
                return Ok(Expanded::Then(Work::Join));
            }
            let resolve = external.resolving(&source, &requirements, template).map_err(|it| external.blame(it))?;
            let resolve = context.graph.add(Work::Run(Arc::new(resolve)));
            context.graph.depend(node, Dependency::OrderOnly, resolve);
            Ok(Expanded::Then(Work::expand(move |context, _| {
                let report = context.view_after(Some(resolve), Sources::Workspace).read(&ViewPath::new(REPORT))?;
                Ok(Expanded::Then(external.in_background(move |external, context, _| {
                    let read = || wheels_in_report(&report.unwrap_or_default()).map_err(explain);
                    let files = external.fetcher.pins.find_or_add(&external.label, &source, context.observer, read)?;
                    external.pinned.get_or_init(|| (source, files));
                    Ok(Layer::default())
                })))
            })))
        });
        graph.add_with(pin, Dependency::OrderOnly, [probe])
    }

    /// It is never cached: the index changes, and its URL may hold a password.
    fn resolving(&self, source: &Source, requirements: &[String], template: Action) -> Result<Action, Problem> {
        let client = &self.fetcher.client;
        let index = client.check_online(&source.to_string()).and_then(|()| client.python_index()).map_err(explain)?;
        let must_run_locally = Some("asks a package index, with this machine's settings");
        let mut action = Action { network: true, cacheable: false, must_run_locally, ..template };
        (action.info.kind, action.info.name) = ("resolve".into(), "requirements".into());
        let words = ["/bin/sh", "-c", RESOLVE, REPORT].into_iter().chain(requirements.iter().map(String::as_str));
        action.arguments = words.map(Into::into).collect();
        action.failure_hints = vec![
            ("No module named pip".into(), "add `python3-pip` to the packages of its toolchain".into()),
            ("No matching distribution".into(), "check the name and version; each package needs a wheel".into()),
        ];
        let environment = Arc::make_mut(&mut action.environment);
        let proxies = PROXY_VARIABLES.iter().filter_map(|&name| Some((name.to_owned(), std::env::var(name).ok()?)));
        let without_tls = index.host_str().filter(|_| index.scheme() == "http").map(|host| ("PIP_TRUSTED_HOST", host));
        let settings = [("PIP_INDEX_URL", index.as_str()), ("PIP_BREAK_SYSTEM_PACKAGES", "1"), ("PIP_NO_INPUT", "1")];
        environment.extend(settings.into_iter().chain(without_tls).map(|(name, value)| (name.into(), value.into())));
        environment.extend(proxies);
        action.secrets = Vec::from_iter(environment.values().filter_map(|value| secret_in_url(value))).into();
        Ok(action)
    }
}
