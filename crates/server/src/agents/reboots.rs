//! Recognises a node that has rebooted, so that it need not wait to be declared lost.

use allot_state::{Incarnation, Node, NodeSpec, Reboot};

/// Returns the report to commit, if `joining` is a later boot of `known` and the report would change anything.
///
/// A clone of the machine looks the same, so the caller must have found that the known agent does not answer. If it is
/// only cut off, the result is that of a network partition: leases still hold, unless `stopped_boot` proves that the
/// known boot has shut down.
pub fn report(known: &Node, joining: &NodeSpec, stopped_boot: &str) -> Option<Reboot> {
    let earlier = &known.spec.incarnation;
    if known.spec.adapter.is_some() || !is_another_boot(earlier, &joining.incarnation) {
        return None;
    }
    let has_stopped_tasks = stopped_boot == earlier.boot;
    let report = Reboot { node: known.id, earlier: earlier.clone(), has_stopped_tasks };
    (known.is_ready() || has_stopped_tasks).then_some(report)
}

/// An agent names its boot as `BOOT-ID/DEVICE/INODE`. A disk's device number may change at a reboot.
fn is_another_boot(earlier: &Incarnation, later: &Incarnation) -> bool {
    let [before, after] = [earlier, later].map(|it| Vec::from_iter(it.boot.split('/')));
    match (&before[..], &after[..]) {
        ([old_boot, _, old_inode], [boot, _, inode]) => {
            earlier.directory == later.directory && old_boot != boot && old_inode == inode
        }
        _ => false,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_copy_or_another_directory_is_no_reboot() {
        let follows = |directory, boot: &str| {
            let earlier = Incarnation { directory: 1, boot: "a/8/5".into() };
            is_another_boot(&earlier, &Incarnation { directory, boot: boot.into() })
        };
        assert!(follows(1, "b/8/5") && follows(1, "b/9/5"));
        assert!(!follows(2, "b/8/5"));
        assert_eq!(["a/8/6", "a/9/5", "b/8/6", "b", ""].map(|boot| follows(1, boot)), [false; 5]);
    }
}
