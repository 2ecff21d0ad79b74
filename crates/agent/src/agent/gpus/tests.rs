use super::listing::{Gpu, Instance, Listing};
use super::table::{Selection, Table};
use super::{load, save, smi};

/// Each word is a GPU: its UUID after `GPU-`, and then any MIG instances after slashes.
fn listing(text: &str) -> Listing {
    let gpu = |(word, index): (&str, u32)| {
        let mut parts = word.split('/');
        let uuid = format!("GPU-{}", parts.next().unwrap());
        let instance = |name| Instance { uuid: format!("MIG-{name}"), ..Instance::default() };
        let instances =
            word.contains('/').then(|| parts.filter(|name| !name.is_empty()).map(instance).collect());
        let name = if word == "aa" { "NVIDIA A100-SXM4-40GB" } else { "Tesla T4" };
        Gpu { index, uuid, name: name.into(), minor: index, fault: None, instances }
    };
    if text == "fails" {
        Err("it failed".into())
    } else {
        Ok(text.split_whitespace().zip(0..).map(gpu).collect())
    }
}

/// Applies each listing in turn, and returns the ids, with `!` after those that take no task.
fn offered(visible: Option<&str>, declared: Option<usize>, in_use: u64, listings: &[&str]) -> String {
    let selection = Selection::new(visible, declared).unwrap();
    let mut table = Table::default();
    for text in listings {
        table.update(&listing(text), &selection, in_use);
    }
    let shown =
        table.slots.iter().map(|slot| format!("{}{}", slot.id, if slot.fault.is_some() { "!" } else { "" }));
    Vec::from_iter(shown).join(" ")
}

#[test]
fn the_agent_offers_what_it_may_see_or_what_is_declared() {
    let offer = |visible, declared| offered(visible, declared, 0, &["aa bb cc"]);
    assert_eq!(offer(None, None), "GPU-aa GPU-bb GPU-cc");
    assert_eq!(offer(None, Some(1)), "GPU-aa");
    assert_eq!(offer(None, Some(4)), "GPU-aa GPU-bb GPU-cc 3");
    assert_eq!(offer(Some("2, GPU-b"), None), "GPU-cc GPU-bb");
    assert_eq!(offer(Some("1,GPU-bb"), None), "GPU-bb");
    assert_eq!(offer(Some("-1"), None), "");
    assert_eq!(offered(None, Some(2), 0, &[""]), "0 1");
    assert!(Selection::new(Some("1"), Some(2)).is_err());

    let mut table = Table::default();
    table.update(&listing("aa bb cc"), &Selection::new(None, None).unwrap(), 0);
    assert_eq!(table.models(), ["A100-SXM4-40GB", "T4"]);
}

#[test]
fn a_gpu_keeps_its_position_when_the_numbering_changes() {
    assert_eq!(offered(None, None, 0, &["aa bb", "bb"]), "GPU-aa! GPU-bb");
    assert_eq!(offered(None, None, 0, &["aa bb", "bb", "cc bb aa"]), "GPU-aa GPU-bb GPU-cc");
    assert_eq!(offered(None, None, 0, &["aa bb", "fails"]), "GPU-aa! GPU-bb!");
    assert_eq!(offered(None, None, 0, &["fails", "aa bb"]), "GPU-aa GPU-bb");
    // The GPU that now has index 0 may be another agent's.
    assert_eq!(offered(Some("0"), None, 0, &["aa bb", "bb"]), "GPU-aa!");
    assert_eq!(offered(None, Some(2), 0, &["aa bb", "fails"]), "GPU-aa! GPU-bb!");
    assert_eq!(offered(None, Some(2), 0b11, &["fails", "aa bb", "bb aa"]), "GPU-aa GPU-bb");
}

#[test]
fn mig_instances_replace_their_gpu_and_move_no_other() {
    assert_eq!(offered(None, None, 0, &["aa/x/y bb"]), "MIG-x GPU-bb MIG-y");
    assert_eq!(offered(None, Some(2), 0, &["aa/x/y/z"]), "MIG-x MIG-y");
    assert_eq!(offered(Some("MIG-y"), None, 0, &["aa/x/y"]), "MIG-y");
    assert_eq!(offered(None, None, u64::MAX, &["aa/ bb"]), "0! GPU-bb");
    assert_eq!(offered(None, None, 0b10, &["aa bb", "aa/x bb"]), "GPU-aa! GPU-bb MIG-x");
    assert_eq!(offered(None, None, 0, &["aa bb", "aa/x bb"]), "GPU-bb MIG-x");
}

#[test]
fn a_table_is_read_again_only_in_the_same_boot() {
    let temp = tempfile::tempdir().unwrap();
    let path = temp.path().join("gpus");
    assert_eq!(load(&path, "one").unwrap(), Table::default());
    let mut table = Table::default();
    table.update(&listing("aa bb/x"), &Selection::new(Some("1,0"), None).unwrap(), 0);
    save(&path, "one", &table).unwrap();
    assert_eq!(load(&path, "one").unwrap(), table);
    assert_eq!(load(&path, "two").unwrap(), Table::default());
}

#[test]
fn without_nvml_the_kernel_module_gives_the_minor_numbers() {
    let shown =
        [smi::parse_information("Model: \t Tesla T4\nGPU UUID: \t GPU-aa\nDevice Minor: \t 3\n").unwrap()];
    let minor = |row| smi::parse_row(row, &shown).map(|gpu| gpu.minor);
    assert_eq!(minor("0, GPU-aa, Tesla T4"), Some(3));
    assert_eq!(minor("1, GPU-bb, Tesla T4"), Some(1));
    assert_eq!(minor("2, [GPU is lost], [GPU is lost]"), None);
    assert_eq!(minor("No devices were found"), None);
}
