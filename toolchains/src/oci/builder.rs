//! Has the machine's own Buildah, Podman or Docker build a Dockerfile, outside the sandbox.

use std::collections::BTreeMap;
use std::ffi::{OsStr, OsString};
use std::io;
use std::os::unix::ffi::{OsStrExt, OsStringExt};
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::time::Duration;

use bstr::{BString, ByteSlice};
use forge_cache::{Digest, Entry, Key, Mode, Store, Tree};
use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;
use serde::Serialize;
use serde_json::Value;

use super::dockerfile::{line_quoted_in, path_copied_by_a_base};
use super::packed::{PackedImage, Part};
use super::secrets::{self, Finder, Mask};
use crate::source::this_architecture;
use crate::{Error, Fault, FetchContext, File, Result};

/// In the order in which they are tried.
const BUILDERS: [&str; 3] = ["buildah", "podman", DOCKER];
const DOCKER: &str = "docker";
/// Buildah reuses a cached step with this flag although the files that it mounts have changed.
const MOUNT: &str = "--mount";
const LINES_SHOWN: usize = 30;
const CHECK_INTERVAL: Duration = Duration::from_millis(20);
/// Raise it when the same build gives another image.
const VERSION: u32 = 2;

/// All that decides an image, apart from its pin and the network.
#[derive(Serialize)]
pub struct Build {
    /// What messages call the Dockerfile.
    #[serde(skip)]
    pub name: String,
    pub dockerfile: String,
    /// The files of the context that it needs.
    pub context: Tree,
    pub is_context_whole: bool,
    /// The text of the context's ignore file. The builder has the last word on what that leaves out.
    pub ignore_file: String,
    pub arguments: BTreeMap<String, String>,
    /// The OCI layouts that further arguments stand for, by the names of those.
    pub bases: BTreeMap<String, Tree>,
    /// The stage to build. If it is empty, that is the last.
    pub target: String,
    /// The name of each secret, with the variable of forge's own environment that holds it.
    pub secrets: BTreeMap<String, String>,
}

impl FetchContext<'_> {
    /// The image of `build` under its `pin`. Calls `on_start` unless a cache has it.
    pub fn build_image(
        &self,
        build: &Build,
        pin: &[File],
        mask: Mask<'_>,
        on_start: impl FnOnce(),
    ) -> Result<PackedImage> {
        self.store.remember_in_own_namespace(&("Dockerfile", VERSION, this_architecture(), pin, build), || {
            self.client.check_online(&format!("the image of {}", build.name))?;
            build.check_that_secrets_are_set()?;
            let secrets = build.secret_values();
            let program = find_builder()?;
            on_start();
            let scratch = self.store.scratch()?;
            let builder =
                Builder { context: self, program, build, pin, secrets, mask, folder: scratch.path().to_owned() };
            builder.write_inputs()?;
            if !build.may_cache_its_steps() {
                return builder.run(false);
            }
            // The builder's own cache would undo `forge lock --update`, so it serves only the later builds under a pin.
            let mut first_image = None;
            let variant = (self.label, &build.arguments, &build.target);
            self.store.remember(&("built with a clean cache", program, variant, pin), || {
                first_image = Some(builder.run(false)?);
                Ok::<_, Error>(Vec::<Digest>::new())
            })?;
            first_image.map_or_else(|| builder.run(true), Ok)
        })
    }
}

impl Build {
    /// What must reach no cache and no message: the secrets, and the logins of the proxies that the builder passes on.
    pub fn secret_values(&self) -> Vec<Vec<u8>> {
        let values = self.secrets.values().filter_map(std::env::var_os).map(OsString::into_vec);
        values.chain(secrets::proxy_logins()).collect()
    }

    fn check_that_secrets_are_set(&self) -> Result<()> {
        for (name, variable) in &self.secrets {
            if std::env::var_os(variable).is_none_or(|value| value.is_empty()) {
                return Err(Fault::Request
                    .error(format!("the secret {name} is not set"), format!("put it in the variable {variable}")));
            }
        }
        Ok(())
    }

    fn may_cache_its_steps(&self) -> bool {
        self.secrets.is_empty() && !self.dockerfile.contains(MOUNT)
    }
}

fn find_builder() -> Result<&'static str> {
    let is_installed = |program: &&str| Command::new(program).arg("--version").output().is_ok();
    BUILDERS.into_iter().find(is_installed).ok_or_else(|| {
        Fault::Machine.error(
            "its image is in no cache, and this machine has no builder",
            "install Buildah, Podman or Docker, or build it with `--remote-upload` on a machine that has one",
        )
    })
}

struct Builder<'a> {
    context: &'a FetchContext<'a>,
    program: &'static str,
    build: &'a Build,
    pin: &'a [File],
    /// See [`Build::secret_values`].
    secrets: Vec<Vec<u8>>,
    mask: Mask<'a>,
    /// It holds the builder's inputs and outputs, and is its working folder.
    folder: PathBuf,
}

impl Builder<'_> {
    fn write_inputs(&self) -> Result<()> {
        let store = self.context.store;
        fs_err::write(self.folder.join("Dockerfile"), &self.build.dockerfile)?;
        // It takes the place of any that the builder would find in the context.
        fs_err::write(self.folder.join("Dockerfile.dockerignore"), format!("{}\n", self.build.ignore_file))?;
        write_tree(&self.build.context, &self.folder.join("context"), store)?;
        for layout in self.build.bases.values() {
            let folder = self.folder.join(name_of_base(layout));
            if !folder.exists() {
                write_tree(layout, &folder, store)?;
            }
        }
        Ok(())
    }

    fn run(&self, may_use_its_cache: bool) -> Result<PackedImage> {
        // The tag stays for as long as the target does, and with it the builder's cache of the steps.
        let tag = format!("localhost/forge-{:.16}", Key::of(&(&self.context.folder, self.context.label)).to_string());
        let (has_succeeded, log) = self.wait_for(&mut self.build_command(&tag, may_use_its_cache))?;
        // Only the log shows the `ONBUILD` lines of a base.
        if may_use_its_cache && log.contains(MOUNT) {
            return self.run(false);
        }
        let image = match self.path_that_it_lacked(&log) {
            Some(path) => {
                let name = &self.build.name;
                let message = format!(
                    "a base image of {name} copies `{path}` with ONBUILD, and got only the files that the Dockerfile names"
                );
                Err(Fault::Request.error(message, "add `whole_context = True`"))
            }
            None if has_succeeded => self.export(),
            None => Err(self.failure(&log)),
        };
        // The builder's copy may have a secret argument in its history.
        if has_succeeded && !self.build.secrets.is_empty() {
            self.wait_for(Command::new(self.program).args(["rmi", &tag]))?;
        }
        image
    }

    fn path_that_it_lacked(&self, log: &str) -> Option<String> {
        if self.build.is_context_whole { None } else { path_copied_by_a_base(&self.build.dockerfile, log) }
    }

    fn build_command(&self, tag: &str, may_use_its_cache: bool) -> Command {
        let Build { arguments, bases, target, secrets, .. } = self.build;
        let is_docker = self.program == DOCKER;
        let mut command = Command::new(self.program);
        command.args(["build", "--file", "Dockerfile", "--iidfile", "id", "--tag", tag]);
        if is_docker {
            command.env("DOCKER_BUILDKIT", "1").args(["--progress", "plain", "--load"]);
        } else {
            // In OCI's own format they would pass over `SHELL`, `HEALTHCHECK` and `ONBUILD`.
            command
                .args(["--format", "docker", "--force-rm", "--ignorefile"])
                .arg(self.folder.join("Dockerfile.dockerignore"));
            command.arg(format!("--layers={}", self.build.may_cache_its_steps()));
            command.args(self.age_of_the_pin().map(|seconds| format!("--cache-ttl={seconds}s")));
        }
        if !may_use_its_cache {
            // Buildah's `--pull` fetches a base only if the registry has a newer one, and so allows a local base.
            command.args(["--no-cache", "--pull"]);
        }
        if !target.is_empty() {
            command.arg(format!("--target={target}"));
        }
        for (name, value) in arguments {
            command.arg(format!("--build-arg={name}={value}"));
        }
        for (name, layout) in bases {
            let base = name_of_base(layout);
            if is_docker {
                command.arg(format!("--build-context={base}=oci-layout://{}", self.folder.join(&base).display()));
                command.arg(format!("--build-arg={name}={base}"));
            } else {
                command.arg(format!("--build-arg={name}=oci:{base}"));
            }
        }
        // No value is on the command line, which every user of the machine can read.
        for (name, variable) in secrets {
            command.envs(std::env::var_os(variable).map(|value| (name, value)));
            command.args([format!("--secret=id={name},env={name}"), format!("--build-arg={name}")]);
        }
        command.arg(self.folder.join("context"));
        command
    }

    /// In seconds. A cached step that is older than the pin may hold what `forge lock --update` was to replace.
    fn age_of_the_pin(&self) -> Option<i64> {
        let pinned = chrono::DateTime::parse_from_rfc3339(&self.pin.first()?.version).ok()?;
        Some((chrono::Utc::now() - pinned.to_utc()).num_seconds().max(1))
    }

    /// Says whether `command` has succeeded, and gives what it printed.
    fn wait_for(&self, command: &mut Command) -> Result<(bool, String)> {
        let log = self.folder.join("log");
        let output = std::fs::File::create(&log)?;
        let mut child = command
            .current_dir(&self.folder)
            .stdin(Stdio::null())
            .stdout(output.try_clone()?)
            .stderr(output)
            .spawn()?;
        loop {
            if self.context.observer.wants_to_stop() {
                kill(Pid::from_raw(child.id().cast_signed()), Signal::SIGTERM).ok();
                child.wait()?;
                return Err(Fault::Stopped.error("interrupted", ""));
            }
            if let Some(status) = child.try_wait()? {
                return Ok((status.success(), (self.mask)(&fs_err::read(&log)?).to_str_lossy().into_owned()));
            }
            std::thread::sleep(CHECK_INTERVAL);
        }
    }

    fn failure(&self, log: &str) -> Error {
        let Build { name, dockerfile, .. } = self.build;
        let lines = Vec::from_iter(log.lines());
        let end = lines[lines.len().saturating_sub(LINES_SHOWN)..].join("\n");
        let error = lines.iter().rfind(|line| line.to_lowercase().starts_with("error")).copied().unwrap_or_default();
        let place = match line_quoted_in(error, dockerfile) {
            Some(line) => format!("line {line} of {name}"),
            None => name.clone(),
        };
        let message = format!("{} failed on {place}:\n{end}", self.program);
        let has_no_engine =
            log.contains("Cannot connect to the Docker daemon") || log.contains("buildx component is missing");
        if has_no_engine {
            return Fault::Machine.error(
                message,
                "start Docker's engine with its `buildx` plug-in, or install Buildah, which needs none",
            );
        }
        let hint = if log.contains("no subuid ranges found") {
            "give your user a range of ids with `usermod --add-subuids` and `--add-subgids`, and install `uidmap`"
        } else if self.program == DOCKER || std::env::var_os("BUILDAH_ISOLATION").is_some() {
            "mend the Dockerfile: the builder's last lines are above"
        } else {
            "mend the Dockerfile; if no `RUN` line can start, as inside a container, set BUILDAH_ISOLATION=chroot"
        };
        Fault::Content.error(message, hint)
    }

    /// Takes the image that has just been built into the cache, unless a secret is in it.
    fn export(&self) -> Result<PackedImage> {
        let id = fs_err::read_to_string(self.folder.join("id"))?;
        let id = id.trim().trim_start_matches("sha256:");
        let mut command = Command::new(self.program);
        // Unlike an OCI layout, Docker's archive keeps `HEALTHCHECK`, `ONBUILD` and `SHELL`.
        match self.program {
            DOCKER => command.args(["save", "--output", "image.tar", id]),
            _ => command.args(["push", id, "docker-archive:image.tar"]),
        };
        let (has_succeeded, log) = self.wait_for(&mut command)?;
        if !has_succeeded {
            return Err(Fault::Machine
                .error(format!("{} cannot export the image:\n{}", self.program, log.trim()), "check the free space"));
        }

        // A store of its own goes away with the scratch folder, so the cache never holds what has not been checked.
        let store = self.context.store;
        let own_store = Store::open(&self.folder.join("store"), store.function)?;
        let mut files = Tree::default();
        files.insert(
            b"image.tar",
            Entry::File { digest: own_store.add_file(&self.folder.join("image.tar"))?, mode: Mode::FILE },
        );
        let image = PackedImage::from_files(&own_store, &files, &self.build.name)?;
        let mut config = own_store.read_blob(&image.config.blob)?;
        if !self.secrets.is_empty() {
            config = self.check_for_secrets(&image, &config, &own_store)?;
        }
        let layers = self.context.in_parallel(&image.layers, |layer| compressed(layer, &own_store, store))?;
        PackedImage::new(store, Part::config(store, store.add_bytes(&config)?)?, layers)
    }

    /// Gives the image's `config` with its history masked.
    fn check_for_secrets(&self, image: &PackedImage, config: &[u8], store: &Store) -> Result<Vec<u8>> {
        let name = &self.build.name;
        let finder = Finder::new(&self.secrets)?;
        for layer in &image.layers {
            if let Some(path) = finder.file_in(store.open_blob(&layer.blob)?)? {
                let path = BString::from((self.mask)(&path));
                let message = format!("{name} has left a secret in /{path}, so forge keeps none of the image");
                return Err(Fault::Content.error(message, "never write that file, or remove it in the same `RUN` line"));
            }
        }
        let mut config: Value = super::manifest::parse(config, name)?;
        if finder.is_in(&config["config"]) {
            let message = format!("{name} has put a secret in a variable or a label, so forge keeps none of the image");
            return Err(Fault::Content.error(message, "use `ARG` or `RUN --mount=type=secret` in place of `ENV`"));
        }
        secrets::mask_history(&mut config, self.mask);
        // Docker repeats the last step's command there.
        config.as_object_mut().and_then(|fields| fields.remove("container_config"));
        Ok(config.to_string().into_bytes())
    }
}

/// Copies a layer between stores, and compresses it if it is a plain tar archive. Most layers are those of the last build.
fn compressed(layer: &Part, from: &Store, to: &Store) -> Result<Part> {
    to.remember(&("compressed layer", VERSION, layer.blob), || {
        let mut content = from.open_blob(&layer.blob)?;
        if !layer.media_type.ends_with("tar") {
            return Part::layer(to, to.add_reader(content)?);
        }
        let file = to.temporary_file()?;
        let mut encoder = flate2::write::GzEncoder::new(file.as_file(), flate2::Compression::fast());
        io::copy(&mut content, &mut encoder)?;
        encoder.finish()?;
        Part::layer(to, to.add_file(file.path())?)
    })
}

/// Buildah names a base after its folder, so each image has a folder of its own, in lower case.
fn name_of_base(layout: &Tree) -> String {
    format!("forge-base-{:.16}", Key::of(layout).to_string())
}

fn write_tree(tree: &Tree, folder: &Path, store: &Store) -> Result<()> {
    store.fetch_blobs(&Vec::from_iter(tree.blobs().copied()))?;
    fs_err::create_dir(folder)?;
    for (path, entry) in tree.iter() {
        let path = folder.join(OsStr::from_bytes(path));
        match entry {
            Entry::Folder(_) => fs_err::create_dir(path)?,
            Entry::Link(target) => fs_err::os::unix::fs::symlink(OsStr::from_bytes(target), path)?,
            Entry::File { digest, .. } => {
                _ = io::copy(&mut store.open_blob(digest)?, fs_err::File::create(path)?.file_mut())?
            }
        }
    }
    // Modes come last, and from the inside out, since a folder's may forbid writing in it.
    for (path, entry) in tree.iter().rev() {
        if let Entry::Folder(mode) | Entry::File { mode, .. } = entry {
            fs_err::set_permissions(folder.join(OsStr::from_bytes(path)), mode.permissions())?;
        }
    }
    Ok(())
}
