use std::alloc::{GlobalAlloc, Layout, System};
use std::fmt::Write;
use std::sync::Mutex;

use framewright::observe::Recorder;
use framewright::platform::Hosted;

use crate::{assert_refused, json, run, stdout};

const MAP: &str = include_str!("../../samples/pc.map");
const LOG: &str = include_str!("../../samples/boot.log");
const TRACE: &str = include_str!("../../samples/kernel.trace");
const CAPTURE: &str = include_str!("../../samples/board.capture");

pub fn as_people_save_it(text: &str) -> Vec<Vec<u8>> {
    let stamped = |stamp| text.lines().map(|line| format!("{stamp} {line}\n")).collect::<String>();
    let texts = [
        text.replace('\n', "\r\n"),
        text.replace('\n', "\r"),
        text.replace('\n', "\r") + "\n",
        text.replace('\n', "\n\n  "),
        text.to_uppercase(),
        text.to_lowercase(),
        text.replace(' ', "\t"),
        text.replace("7f", "7F").replace("0x", "0X"),
        format!("\u{feff}{text}"),
        stamped("\x1b[32m[1.5]\x1b[0m"),
        stamped("[   12.500000]"),
        stamped("2024-01-02T12:00:01Z"),
        stamped("Jan  2 12:00:01 host kernel:"),
    ];
    let utf16 = format!("\u{feff}{text}").encode_utf16().flat_map(u16::to_le_bytes).collect();
    texts.into_iter().map(String::into_bytes).chain([utf16]).collect()
}

#[test]
fn saved_and_pasted_files_read_like_clean_ones() {
    for map in [MAP, LOG] {
        let free = json("map FILE", map)["free_frames"].clone();
        for variant in as_people_save_it(map) {
            assert_eq!(json("map FILE", variant)["free_frames"], free);
        }
    }
    for trace in [TRACE, CAPTURE] {
        let command = "replay FILE --ram 16M --addresses";
        let clean = stdout(command, trace);
        for variant in as_people_save_it(trace) {
            assert_eq!(stdout(command, variant), clean);
        }
    }
}

#[test]
fn a_bad_line_is_named_by_its_number() {
    for bad in ["0x0 0x1000", "4096 8192 usable", "0x2000 0x1000 usable", "0x0 0x1000 useable"] {
        assert_refused("map FILE", format!("# a map\n\n{bad}\n{MAP}"), "line 3");
    }
    assert_refused("map FILE", "x\nBIOS-e820: [mem 0x0-0xfffff] usa", "line 2");
    for bad in ["hello", "o 1 8 8 0", "f 2 0", "r 2 8 0", "o 2 -8 8 0", "p 2 1 1 x 0", "f 1 0 0"] {
        let trace = format!("o 1 8 8 0\n\n{bad}\n");
        assert_refused("replay FILE --ram 1M --addresses", trace, "line 3");
    }
}

#[test]
fn input_past_a_limit_is_refused() {
    let file = tempfile::NamedTempFile::new().unwrap();
    file.as_file().set_len((1 << 30) + 1).unwrap();
    let path = file.path().display();
    assert_refused(&format!("map {path}"), "", "limit of 64 MiB");
    assert_refused(&format!("replay {path} --ram 1M"), "", "limit of 1 GiB");
    assert_refused("map FILE", "0x0 0x1 bad\n".repeat(100_001), "limit of 100000 regions");
    assert_refused("replay FILE --ram 65T", "", "limit of 64 TiB");
    assert_refused("replay FILE --arena 5G", "", "limit of 4 GiB");
}

#[test]
fn the_sample_capture_is_put_in_order_and_replayed() {
    let report = json("replay samples/board.capture --arena 2K", "");
    for (name, value) in
        [("events", 6), ("refused", 0), ("peak_live_bytes", 624), ("live_bytes", 24)]
    {
        assert_eq!(report[name], value, "{name}");
    }
}

#[test]
fn a_gap_a_repeat_or_damage_in_a_capture_is_an_error() {
    let command = "replay FILE --arena 2K";
    assert_refused(command, CAPTURE.replace("@fw1 2 ", "lost "), "record 2 is missing");
    assert_refused(command, CAPTURE.replace(" 200 ", " 208 "), "line 3: damaged record");
    assert_refused(command, CAPTURE.repeat(2), "comes twice");
    assert_refused(command, CAPTURE.replace("@fw1", "@fw2"), "version 2");
}

/// The events that are replayed, and the warnings.
fn events_and_warnings(text: &str) -> (u64, String) {
    let command = "replay FILE --arena 2K";
    let warnings = String::from_utf8(run(command, text).stderr).unwrap();
    (json(command, text)["events"].as_u64().unwrap(), warnings)
}

#[test]
fn records_after_a_root_prompt_are_read() {
    let last_two = CAPTURE.replace("0.004 @", "# 0.004 @").replace("@fw1 5", "# @fw1 5");
    for text in [last_two, CAPTURE.replace("@fw1 2", "# @fw1 2"), CAPTURE.replace('\n', "\n# ")] {
        let (events, warnings) = events_and_warnings(&text);
        assert!(events == 6 && warnings.contains("are read"), "{text}: {warnings}");
    }
}

#[test]
fn records_in_real_comments_are_left_out() {
    let first_four = CAPTURE.split_once("0.004").unwrap().0;
    let (events, warnings) =
        events_and_warnings(&(CAPTURE.replace('\n', "\n# ") + "\n" + first_four));
    assert!(events == 4 && warnings.contains("(6, from line 2) are left out"), "{warnings}");
    assert_eq!(events_and_warnings(&format!("# @fw1 SEQUENCE CPU\n{CAPTURE}")), (6, String::new()));
    let quoted = "# @fw1 0 0 a 20000100 64 4 *28b0cffb\no 1 64 4 0\nf 1 0\n";
    assert_eq!(events_and_warnings(quoted), (2, String::new()));
}

#[test]
fn trace_lines_in_a_capture_are_not_skipped_in_silence() {
    let (events, warnings) = events_and_warnings(&format!("{CAPTURE}o 1 64 4 0\n"));
    assert!(events == 6 && warnings.contains("line 10:"), "{warnings}");
}

#[test]
fn what_the_recorder_writes_is_read() {
    static LINES: Mutex<String> = Mutex::new(String::new());
    let heap = Recorder::<_, Hosted>::new(System, |record| {
        writeln!(LINES.lock().unwrap(), "{record}").unwrap();
    });
    let [old, new] = [100, 700].map(|size| Layout::from_size_align(size, 16).unwrap());
    // SAFETY: the block is live, and is passed with its layout.
    unsafe { heap.dealloc(heap.realloc(heap.alloc(old), old, new.size()), new) };
    let report = json("replay FILE --arena 2K", &*LINES.lock().unwrap());
    assert_eq!((&report["events"], &report["peak_live_bytes"]), (&3.into(), &700.into()));
}

#[test]
fn a_short_fuzzing_run_finds_nothing() {
    let out = stdout("fuzz --runs 1500", "");
    let accepted: u32 = out.split(' ').nth(2).unwrap().parse().unwrap();
    assert!((150..1350).contains(&accepted), "{out}");
}
