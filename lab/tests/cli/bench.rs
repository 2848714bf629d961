//! The figures that are counted rather than timed, and the form of the rest.

use std::collections::BTreeMap;

use crate::{assert_refused, stdout};

fn figures(arguments: &str) -> BTreeMap<String, f64> {
    let row = |line: &str| {
        let [workload, allocator, value, _] = line.split('\t').collect::<Vec<_>>()[..] else {
            panic!("{line}")
        };
        // On a busy host a peer may be too slow to get a figure.
        let value = if value == "-" { f64::NAN } else { value.parse().unwrap() };
        (format!("{workload} {allocator}"), value)
    };
    stdout(&format!("bench {arguments} --tsv"), "").lines().map(row).collect()
}

#[test]
fn linux_pages_touches_no_more_blocks_than_linux_and_compacts_to_the_minimum() {
    let rows = figures("placement");
    assert!(rows["linux-pages framewright"] <= rows["linux-pages ref:linux"], "{rows:?}");
    let ratio = rows["linux-pages-compacted framewright"] / rows["linux-pages ref:minimum"];
    assert!((1.0..=1.05).contains(&ratio), "{rows:?}");
}

#[test]
fn shared_locks_are_counted() {
    let rows = figures("scaling -w frames-handoff-1,frames-handoff-2");
    assert!(rows["frames-handoff-2 framewright"] > rows["frames-handoff-1 framewright"]);
}

#[test]
fn timed_workloads_give_a_row_each() {
    for arguments in ["frames -w huge,pair-2t", "heap -w pair,arena-churn"] {
        let rows = figures(&format!("{arguments} --rounds 1 -a framewright"));
        assert_eq!(rows.values().filter(|&&time| time > 0.0).count(), 2);
    }
    assert_refused("bench frames -w nothing", "", "there are pair, pair-2t");
}

#[test]
fn every_daily_workload_runs_on_us_and_on_a_peer() {
    let rows = figures("daily -w *-small,handoff-small-2t --rounds 1 -a framewright,talc,bitmap");
    let workloads = ["typed", "fork", "process-life", "packets", "buffers", "vec-growth", "parse"];
    for workload in workloads.into_iter().chain(["process-life-batch", "board", "burst"]) {
        assert!(rows[&format!("{workload}-small framewright")] > 0.0);
    }
    assert!(rows["handoff-small-2t framewright"] > 0.0);
    assert_eq!(rows.len(), 2 * 11, "{rows:?}");
}

#[test]
fn an_aged_machine_gives_a_time_and_a_masked_stretch_for_each_call() {
    let rows = figures("aged -w *-striped-1G*,frame-*added-1G* --rounds 2");
    let calls =
        ["small", "frame-free", "exit", "huge-free", "long", "refused", "drain", "compact", "add"];
    for row in calls.map(|call| format!("{call}-striped")).into_iter().chain(["frame-added".into()])
    {
        for figure in ["", "-masked", "-masked-first"] {
            assert!(rows[&format!("{row}-1G{figure} framewright")] > 0.0, "{row}{figure}");
        }
    }
    assert!(!rows.contains_key("long-free-striped-1G framewright"), "no run is that long");
    let table = stdout("bench aged -w small-fresh-1G,small-striped-1G --rounds 1", "");
    assert!(table.contains("small-fresh") && table.contains("small-striped"), "{table}");
    assert_refused("bench aged -w small", "", "there are small-fresh-1G, ");
}

#[test]
fn sixty_four_cpus_rarely_take_a_shared_lock() {
    let rows =
        figures("scaling -w frames-local-64,heap-local-64,frames-handoff-64,heap-handoff-64");
    assert_eq!(rows.len(), 4);
    for (row, locks) in rows {
        assert!(locks < if row.contains("local") { 10.0 } else { 50.0 }, "{row}: {locks}");
    }
}

#[test]
fn the_ratios_are_drawn() {
    let folder = tempfile::tempdir().unwrap();
    let file = folder.path().join("speed.svg");
    let arguments = format!("bench daily -w board-small --rounds 1 --svg {}", file.display());
    stdout(&arguments, "");
    assert!(std::fs::read_to_string(&file).unwrap().contains("board"));
    let alone = crate::run(&format!("{arguments} -a framewright"), "");
    assert!(String::from_utf8_lossy(&alone.stderr).contains("--svg needs a workload"));
}
