//! The machine's GPUs as the devices that the engine lends to actions.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use bstr::BString;
use forge_engine::{Blame, Command, DeviceRequest, Lease, Mount, Problem, RemoteDeviceRequest, ViewPath};
use forge_gpu::{COMPAT_FOLDER, Fault, GpuSettings, Gpus, Need, is_newer_driver};

const NO_GPU: &str = "no card";

pub(crate) struct GpuRequest {
    pub gpus: Arc<Gpus>,
    pub need: Need,
}

/// The request that [`DeviceRequest::for_remote`] has described, for this machine's GPUs.
pub fn request_from(description: &[u8], settings: &GpuSettings) -> Option<Arc<dyn DeviceRequest>> {
    let (specs, amount): (Vec<&str>, f64) = postcard::from_bytes(description).ok()?;
    Some(Arc::new(GpuRequest { gpus: Gpus::new(settings), need: Need::new(&specs, amount).ok()? }))
}

pub(crate) fn any_card(gpus: &Arc<Gpus>) -> Arc<dyn DeviceRequest> {
    Arc::new(GpuRequest { gpus: gpus.clone(), need: Need::new(&["any"], 1.0).expect("the need is valid") })
}

pub(crate) fn problem_of_gpu(error: forge_gpu::Error) -> Problem {
    let blame = if error.fault == Fault::Request { Blame::Input } else { Blame::Machine };
    let mut problem = Problem::new(blame, error.message);
    if !error.hint.is_empty() {
        problem.hints.push(error.hint);
    }
    problem
}

impl DeviceRequest for GpuRequest {
    fn for_remote(&self) -> RemoteDeviceRequest {
        let (specs, amount) = self.need.parts();
        let share = (amount != 1.0).then(|| ("gpu-share", amount.to_string()));
        let platforms =
            specs.iter().map(|spec| [("gpu", (*spec).to_owned())].into_iter().chain(share.clone()).collect());
        let description = postcard::to_stdvec(&(&specs, amount)).expect("a vector knows its length");
        RemoteDeviceRequest { platforms: platforms.collect(), description }
    }

    fn identities(&self) -> Vec<String> {
        self.gpus.identities(&self.need)
    }

    fn accepts(&self, identity: &str) -> bool {
        self.need.is_met_by(identity)
    }

    fn try_lease(&self) -> Result<Option<Box<dyn Lease>>, Problem> {
        Ok(self.gpus.try_lease(&self.need).map_err(problem_of_gpu)?.map(|lease| Box::new(GpuLease(lease)) as _))
    }
}

struct GpuLease(forge_gpu::Lease);

impl Lease for GpuLease {
    fn identity(&self) -> String {
        self.0.identity.clone()
    }

    fn toolchain_folder(&self) -> Option<ViewPath> {
        self.0.access.nvidia_driver.map(|_| ViewPath::new(COMPAT_FOLDER))
    }

    fn grant_access(&self, command: &mut Command, in_toolchain_folder: &[BString]) {
        let forge_gpu::Access { files, devices, texts, nvidia_driver, variables, search_paths } = &self.0.access;
        for (path, real) in files {
            let bind = Mount::Bind { real: real.as_path().into(), writable: false };
            command.mounts.push((path.as_path().into(), bind));
        }
        for (path, text) in texts {
            command.mounts.push((path.as_path().into(), Mount::Text(text.as_str().into())));
        }
        command.device_files = devices.iter().map(|device| device.as_path().into()).collect();
        for (&name, value) in variables {
            // A test may choose its own HSA_XNACK, but not another job's card.
            if name == "CUDA_VISIBLE_DEVICES" || !command.environment.contains_key(name) {
                command.environment.insert(name.to_owned(), value.clone());
            }
        }
        let is_newer = |name: &BString| nvidia_driver.is_some_and(|driver| is_newer_driver(&name.to_string(), driver));
        let compat = in_toolchain_folder.iter().any(is_newer).then_some(("LD_LIBRARY_PATH", COMPAT_FOLDER));
        for (name, folder) in compat.into_iter().chain(search_paths.iter().map(|(name, folder)| (*name, *folder))) {
            let list = command.environment.entry(name.to_owned()).or_default();
            *list = format!("{list}:{folder}").trim_start_matches(':').to_owned();
        }
        command.sees_device_drivers = true;
    }

    fn check_health(&self, after_trouble: bool) -> Result<(), String> {
        self.0.check_health(after_trouble)
    }
}

/// For an action that is worth trying without its GPU, such as the listing that tells how many cases cannot run.
/// If it then fails, the missing GPU is blamed.
pub(crate) struct IfPresent {
    request: Arc<dyn DeviceRequest>,
    has_tried_without: AtomicBool,
}

impl IfPresent {
    pub fn of(request: Arc<dyn DeviceRequest>) -> Arc<dyn DeviceRequest> {
        Arc::new(Self { request, has_tried_without: AtomicBool::new(false) })
    }
}

impl DeviceRequest for IfPresent {
    fn for_remote(&self) -> RemoteDeviceRequest {
        self.request.for_remote()
    }

    fn identities(&self) -> Vec<String> {
        self.request.identities()
    }

    fn accepts(&self, identity: &str) -> bool {
        self.request.accepts(identity)
    }

    fn fallback_identity(&self) -> Option<String> {
        Some(NO_GPU.into())
    }

    fn try_lease(&self) -> Result<Option<Box<dyn Lease>>, Problem> {
        match self.request.try_lease() {
            Err(_) if !self.has_tried_without.swap(true, Ordering::Relaxed) => Ok(Some(Box::new(NoGpu))),
            lease => lease,
        }
    }
}

struct NoGpu;

impl Lease for NoGpu {
    fn identity(&self) -> String {
        NO_GPU.into()
    }

    fn grant_access(&self, _: &mut Command, _: &[BString]) {}

    fn check_health(&self, after_trouble: bool) -> Result<(), String> {
        if after_trouble { Err("it had no GPU".into()) } else { Ok(()) }
    }
}
