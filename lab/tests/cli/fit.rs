use crate::{assert_refused, json};

#[test]
fn the_smallest_heap_serves_and_the_next_smaller_does_not() {
    let fit = json("fit samples/board.capture", "");
    let refused = |size: u64| {
        json(&format!("replay samples/board.capture --arena {size}"), "")["refused"] != 0
    };
    let [smallest, checked] =
        ["smallest_bytes", "checked_to_bytes"].map(|f| fit[f].as_u64().unwrap());
    assert!(!refused(smallest) && !refused(checked) && refused(smallest - 8));
    assert!(checked * 10 >= smallest * 11);
}

#[test]
fn a_trace_that_no_heap_serves_is_refused() {
    assert_refused("fit FILE", "o 1 8 8 0\no 2 8 3 0", "line 2");
    assert_refused("fit FILE", "o 1 99999999999 8 0", "line 1");
    assert_refused("fit FILE", "# nothing", "no allocations");
}
