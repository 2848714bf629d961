//! The tree against a shadow: a sorted list that is searched from end to end.

use std::boxed::Box;
use std::vec::Vec;

use proptest::prelude::*;

use super::*;

#[path = "../../../tests/support/seeded.rs"]
#[allow(unreachable_pub, reason = "shared with the integration tests")]
mod seeded;

const BOUNDS: Range<usize> = 100..4100;

#[derive(Clone, Debug)]
enum Step {
    /// Takes `size` addresses, `skip` after the start of the first gap that has room for both.
    Take {
        size: usize,
        skip: usize,
    },
    Remove {
        address: usize,
    },
}

fn step() -> impl Strategy<Value = Step> {
    prop_oneof![
        3 => (1..20_usize, 0..3_usize).prop_map(|(size, skip)| Step::Take { size, skip }),
        1 => (1..400_usize, 0..200_usize).prop_map(|(size, skip)| Step::Take { size, skip }),
        4 => (0..4200_usize).prop_map(|address| Step::Remove { address }),
    ]
}

fn gaps(shadow: &[Range<usize>]) -> impl Iterator<Item = Range<usize>> {
    let starts = [BOUNDS.start].into_iter().chain(shadow.iter().map(|range| range.end));
    let ends = shadow.iter().map(|range| range.start).chain([BOUNDS.end]);
    starts.zip(ends).map(|(start, end)| start..end)
}

/// Checks the balance, lists the ranges in order, and returns the height.
fn audit(tree: &Link<usize>, ranges: &mut Vec<Range<usize>>) -> u8 {
    let Some(node) = tree else { return 0 };
    let lower = audit(&node.children[0], ranges);
    ranges.push(node.range.clone());
    let higher = audit(&node.children[1], ranges);
    assert!(lower.abs_diff(higher) <= 1, "unbalanced at {:?}", node.range);
    assert_eq!((node.height, node.value), (1 + lower.max(higher), node.range.start));
    node.height
}

fn node(range: Range<usize>) -> &'static mut Node<usize> {
    Box::leak(Box::new(Node { range: range.clone(), ..Node::new(range.start) }))
}

proptest! {
    #![proptest_config(seeded::config(48))]

    #[test]
    fn the_tree_agrees_with_a_sorted_list(steps in prop::collection::vec(step(), 1..600)) {
        let (mut tree, mut shadow) = (RangeTree::new(BOUNDS), Vec::<Range<usize>>::new());
        for step in steps {
            match step {
                Step::Take { size, skip } => {
                    let first = gaps(&shadow).find(|gap| gap.len() >= size + skip);
                    prop_assert_eq!(tree.first_gap(size + skip), first.clone().map(|gap| gap.start));
                    if let Some(range) = first.map(|gap| gap.start + skip..gap.start + skip + size) {
                        tree.insert(node(range.clone()));
                        shadow.insert(shadow.partition_point(|it| it.start < range.start), range);
                    }
                }
                Step::Remove { address } => {
                    let gap = gaps(&shadow).find(|gap| gap.contains(&address));
                    prop_assert_eq!(tree.gap_at(address), gap);
                    let index = shadow.iter().position(|range| range.contains(&address));
                    let range = index.map(|index| shadow.remove(index));
                    prop_assert_eq!(&tree.get(address).map(|found| found.0), &range);
                    prop_assert_eq!(tree.remove(address).map(|node| node.range.clone()), range);
                }
            }
            let mut ranges = Vec::new();
            audit(&tree.root, &mut ranges);
            prop_assert_eq!(&ranges, &shadow);
            prop_assert_eq!(Some(tree.widest_gap()), gaps(&shadow).map(|gap| gap.len()).max());
        }
    }
}

#[test]
fn ranges_taken_in_order_leave_the_tree_shallow() {
    let mut tree = RangeTree::new(0..usize::MAX);
    (0..10_000).for_each(|start| tree.insert(node(start..start + 1)));
    assert_eq!(audit(&tree.root, &mut Vec::new()), 14);
}
