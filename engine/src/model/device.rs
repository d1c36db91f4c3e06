//! Hardware that an action borrows. The engine knows only that a device is scarce, and may break down.

use bstr::BString;
use forge_sandbox::{Ask, Command, Error, Item, Question, View, ViewPath};

use super::Problem;
use crate::view::{Step, follow_links};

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

    /// A folder that a pinned toolchain may have, and whose entries change how the device is granted.
    fn toolchain_folder(&self) -> Option<ViewPath> {
        None
    }

    /// Adds the files and variables that let `command` use the device. `in_toolchain_folder` are the names in
    /// [`Self::toolchain_folder`].
    fn grant_access(&self, command: &mut Command, in_toolchain_folder: &[BString]);

    /// Probes the device if it is new to this process, or `after_trouble`. An error says what is wrong with the device,
    /// or what was wrong during the trouble. A device that stays broken is not leased again.
    fn check_health(&self, after_trouble: bool) -> Result<(), String>;
}

/// Lets `command`, which has a pinned toolchain, use a leased device. Gives what that has asked of `view`, which belongs in
/// the command's footprint.
pub fn grant_in_pinned_toolchain(
    lease: &dyn Lease,
    command: &mut Command,
    view: &dyn View,
) -> Result<Vec<Question>, Error> {
    let mut asked = Vec::new();
    let mut names = Vec::new();
    if let Some(folder) = lease.toolchain_folder() {
        let resolved = follow_links(&folder, |path| {
            asked.push(Question { path: path.clone(), ask: Ask::Kind });
            Ok::<_, Error>(match view.look_up(path)? {
                Some(Item::Folder(_)) => Step::Present,
                Some(Item::Link(target)) => Step::Link(target),
                Some(Item::File { .. }) | None => Step::Absent,
            })
        })?;
        if let Some(folder) = resolved {
            names.extend(view.list(&folder)?.into_iter().map(|(name, _)| name));
            asked.push(Question { path: folder, ask: Ask::Content });
        }
    }
    lease.grant_access(command, &names);
    Ok(asked)
}
