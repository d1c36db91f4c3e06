//! The symbolic links among the sources, which must lead in a view to what they lead to on the machine.

use bstr::{BString, ByteSlice};
use forge_sandbox::{Error, ViewPath};

use super::ActionView;
use crate::model::RealPath;

impl ActionView {
    /// The target that the view shows for the source `link`.
    ///
    /// The workspace is at another path in a view. So an absolute link into it is redirected to `/forge/src`, and a
    /// relative link out of it becomes absolute.
    pub(super) fn link_target_in_view(&self, link: &RealPath, target: BString) -> forge_cache::Result<BString> {
        let root = &self.world.workspace.root;
        let in_view = |inside: &[u8]| BString::from(ViewPath::sources().join(inside).as_bytes());
        let Some(folder) = link.under(root).map(|relative| ViewPath::sources().join(relative).join("..")) else {
            return Ok(target);
        };
        let is_absolute = target.starts_with(b"/");
        let named = if is_absolute { RealPath::new(&target) } else { link.join("..").join(&target) };
        if let Some(inside) = named.under(root) {
            let leads_there_in_a_view = !is_absolute && in_view(inside) == folder.join(&target).as_bytes();
            return Ok(if leads_there_in_a_view { target } else { in_view(inside) });
        }
        let Some(end) = self.generation.disk.resolve(&named)? else { return Ok(target) };
        match end.path.under(root) {
            Some(inside) => Ok(in_view(inside)),
            None if is_absolute => Ok(target),
            None => Ok(named.as_bytes().into()),
        }
    }

    /// Fails if `link` is a source that leads to something on the machine, and to nothing in the view. An action that
    /// has met it would go on as if those files did not exist.
    pub(super) fn check_source_link(&self, link: &ViewPath, target: &BString) -> Result<(), Error> {
        let outside = RealPath::new(target);
        let is_in_every_sandbox = ["/dev", "/forge", "/proc", "/sys"].iter().any(|top| outside.under(top).is_some());
        if !target.starts_with(b"/") || is_in_every_sandbox || self.is_in_a_layer(link) {
            return Ok(());
        }
        let Some(name) = link.under(ViewPath::sources()) else { return Ok(()) };
        if self.generation.disk.resolve(&outside)?.is_none() || self.resolve(&outside)?.is_some() {
            return Ok(());
        }
        let quoted = format!("{:?}", target.to_str_lossy());
        let cure = match self.toolchain.root {
            None => format!(
                "add `host_toolchain(name = \"machine\", paths = [{quoted}])` to BUILD.forge, with \
                 `toolchain = \":machine\"` on this target"
            ),
            Some(_) => {
                "a pinned toolchain shows nothing of this machine, so move those files into the workspace".into()
            }
        };
        Err(Error::Unanswerable {
            why: format!("the link {name} leads out of the workspace, to {target}, which is not declared"),
            hint: format!("{cure}; if the build does not need it, list `{name}` under `exclude` in forge.toml"),
        })
    }
}
