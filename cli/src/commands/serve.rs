//! `forge cache serve`.

use std::io::Write;
use std::net::ToSocketAddrs;
use std::path::Path;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;

use forge_engine::{Event, Problem};
use forge_remote::server::{Access, Options, Server, Tls};
use forge_rules::text_file;
use signal_hook::consts::{SIGINT, SIGTERM};

use crate::arguments::Serve;
use crate::report::Report;
use crate::settings::parse_toml;

pub fn serve(flags: &Serve) -> Result<(), Problem> {
    let Serve { dir, listen: wanted, max_size, tokens, tls_cert, tls_key } = flags;
    let listen = wanted.to_socket_addrs().ok().and_then(|mut addresses| addresses.next()).ok_or_else(|| {
        Problem::input(format!("`{wanted}` is no address to listen on")).hint("write HOST:PORT, as in 127.0.0.1:9092")
    })?;
    let is_public = !listen.ip().to_canonical().is_loopback();
    if is_public && tokens.is_none() {
        return Err(Problem::input(format!("with no tokens, anyone who reaches {listen} could write to the cache"))
            .hint("pass `--tokens FILE`, or listen on loopback"));
    }
    let access = tokens.as_deref().map(read_tokens).transpose()?.unwrap_or_default();
    let tls = tls_cert.as_deref().zip(tls_key.as_deref());
    let tls = tls.map(|(chain, key)| Tls::new(&read(chain)?, &read(key)?).map_err(Problem::input)).transpose()?;
    let secure = if tls.is_some() { "s" } else { "" };
    if is_public && tls.is_none() {
        Report::new(None).take(Event::Warning("without `--tls-cert`, tokens cross the network in the clear".into()));
    }

    let stop = Arc::new(AtomicBool::new(false));
    for signal in [SIGINT, SIGTERM] {
        signal_hook::flag::register(signal, stop.clone())?;
    }
    let server = Server::open(Options { directory: dir.clone(), listen, size_limit: *max_size, access, tls })?;
    let address = server.address()?;
    writeln!(std::io::stdout(), "serving grpc{secure}://{address} and http{secure}://{address}").ok();
    Ok(server.run(&stop)?)
}

fn read(path: &Path) -> Result<Vec<u8>, Problem> {
    fs_err::read(path).map_err(|error| Problem::input(error.to_string()))
}

fn read_tokens(path: &Path) -> Result<Access, Problem> {
    let (name, hint) = (path.to_string_lossy(), "docs/shared-cache.md in forge's source describes this file");
    let tokens = parse_toml(&name, &text_file::decode(&name, read(path)?)?, |_| true).map_err(|it| it.hint(hint))?;
    Access::new(tokens).map_err(|why| Problem::input(format!("{name}: {why}")).hint(hint))
}
