//! Hardware that an action borrows, such as a GPU. The engine knows only that it is scarce, and may fall sick.

use forge_sandbox::Command;

use crate::Problem;

pub trait DeviceRequest: Send + Sync {
    /// Of each device here that would serve. A result holds only for the identity that it ran on.
    fn identities(&self) -> Vec<String>;

    /// Whether another machine's device would serve. That counts only where there is none that would.
    fn is_served_by(&self, identity: &str) -> bool;

    /// The identity of what [`Self::try_lease`] lends where no device would serve, if it lends anything.
    fn stand_in(&self) -> Option<String> {
        None
    }

    fn order(&self) -> DeviceOrder;

    /// Never waits: `None` means that all are busy, and an error that none here can serve.
    fn try_lease(&self) -> Result<Option<Box<dyn Lease>>, Problem>;
}

/// A request, as a farm takes it.
pub struct DeviceOrder {
    /// The properties of each kind of worker that would serve.
    pub platforms: Vec<Vec<(&'static str, String)>>,
    /// What makes the same request again, on that worker.
    pub description: Vec<u8>,
}

/// Dropping it gives the device back.
pub trait Lease: Send {
    fn identity(&self) -> String;

    /// Lets the command use the device.
    fn equip(&self, command: &mut Command);

    /// Probes the device if it is new to this process, or `after_trouble`. An error says what is wrong with it, and
    /// means that it will not be leased again.
    fn check_health(&self, after_trouble: bool) -> Result<(), String>;
}
