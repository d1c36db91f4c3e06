//! Hardware that an action borrows. The engine knows only that a device is scarce, and may break down.

use forge_sandbox::Command;

use super::Problem;

/// An action's need for a device.
pub trait DeviceRequest: Send + Sync {
    /// The identity of each device of this machine that would do. A result holds only for the identity that it ran on.
    fn identities(&self) -> Vec<String>;

    /// Whether a device of another machine would do. Its results count only on a machine that has no such device.
    fn accepts(&self, identity: &str) -> bool;

    /// The identity of what [`Self::try_lease`] gives on a machine without such a device, if it gives anything.
    fn fallback_identity(&self) -> Option<String> {
        None
    }

    fn for_remote(&self) -> RemoteDeviceRequest;

    /// It never waits. `None` means that all the devices that would do are busy, and an error that there is none.
    fn try_lease(&self) -> Result<Option<Box<dyn Lease>>, Problem>;
}

/// A [`DeviceRequest`] in the form that a farm takes.
pub struct RemoteDeviceRequest {
    /// The platform properties of each kind of worker that would do.
    pub platforms: Vec<Vec<(&'static str, String)>>,
    /// The bytes from which that worker makes the same request of its own devices.
    pub description: Vec<u8>,
}

/// The right to use a device. Dropping it gives the device back.
pub trait Lease: Send {
    fn identity(&self) -> String;

    /// Adds the files and variables that let `command` use the device.
    fn grant_access(&self, command: &mut Command);

    /// Probes the device if it is new to this process, or `after_trouble`. An error says what is wrong with the device,
    /// or what was wrong during the trouble. A device that stays broken is not leased again.
    fn check_health(&self, after_trouble: bool) -> Result<(), String>;
}
