//! The machine's GPUs as the devices that the engine lends to actions.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use forge_engine::{Command, DeviceOrder, DeviceRequest, Furnishing, Lease, Problem};
use forge_toolchains::gpu::{self, GpuSettings, Gpus, Need};

use crate::fetch::explain;

const NO_CARD: &str = "no card";

pub(crate) struct GpuRequest {
    pub gpus: Arc<Gpus>,
    pub need: Need,
}

/// The request that [`DeviceRequest::order`] has described, for this machine's cards.
pub fn request_from(description: &[u8], settings: &GpuSettings) -> Option<Arc<dyn DeviceRequest>> {
    let (wishes, amount): (Vec<&str>, f64) = postcard::from_bytes(description).ok()?;
    Some(Arc::new(GpuRequest { gpus: Gpus::new(settings), need: Need::new(&wishes, amount).ok()? }))
}

impl DeviceRequest for GpuRequest {
    fn order(&self) -> DeviceOrder {
        let (wishes, amount) = self.need.parts();
        let share = (amount != 1.0).then(|| ("gpu-share", amount.to_string()));
        let platforms =
            wishes.iter().map(|wish| [("gpu", (*wish).to_owned())].into_iter().chain(share.clone()).collect());
        let description = postcard::to_stdvec(&(&wishes, amount)).expect("a vector knows its length");
        DeviceOrder { platforms: platforms.collect(), description }
    }

    fn identities(&self) -> Vec<String> {
        self.gpus.identities(&self.need)
    }

    fn is_served_by(&self, identity: &str) -> bool {
        self.need.is_met_by(identity)
    }

    fn try_lease(&self) -> Result<Option<Box<dyn Lease>>, Problem> {
        Ok(self.gpus.try_lease(&self.need).map_err(explain)?.map(|lease| Box::new(GpuLease(lease)) as _))
    }
}

struct GpuLease(gpu::Lease);

impl Lease for GpuLease {
    fn identity(&self) -> String {
        self.0.identity.clone()
    }

    fn equip(&self, command: &mut Command) {
        let gpu::Access { files, variables, search_paths } = &self.0.access;
        for (path, real) in files {
            let bind = Furnishing::Bind { real: real.as_path().into(), writable: false };
            command.furnishings.push((path.as_path().into(), bind));
        }
        command.environment.extend(variables.iter().map(|(&name, value)| (name.to_owned(), value.clone())));
        for (&name, folder) in search_paths {
            let list = command.environment.entry(name.to_owned()).or_default();
            *list = format!("{list}:{folder}").trim_start_matches(':').to_owned();
        }
        command.sees_drivers = true;
    }

    fn check_health(&self, after_trouble: bool) -> Result<(), String> {
        self.0.check_health(after_trouble)
    }
}

/// For an action that is worth trying without its card, such as the listing that tells how many cases cannot run.
/// If it then fails, the missing card is blamed.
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
    fn order(&self) -> DeviceOrder {
        self.request.order()
    }

    fn identities(&self) -> Vec<String> {
        self.request.identities()
    }

    fn is_served_by(&self, identity: &str) -> bool {
        self.request.is_served_by(identity)
    }

    fn stand_in(&self) -> Option<String> {
        Some(NO_CARD.into())
    }

    fn try_lease(&self) -> Result<Option<Box<dyn Lease>>, Problem> {
        match self.request.try_lease() {
            Err(_) if !self.has_tried_without.swap(true, Ordering::Relaxed) => Ok(Some(Box::new(NoCard))),
            lease => lease,
        }
    }
}

struct NoCard;

impl Lease for NoCard {
    fn identity(&self) -> String {
        NO_CARD.into()
    }

    fn equip(&self, _: &mut Command) {}

    fn check_health(&self, after_trouble: bool) -> Result<(), String> {
        if after_trouble { Err("it had no GPU".into()) } else { Ok(()) }
    }
}
