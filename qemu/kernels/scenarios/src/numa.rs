//! Machines whose device tree has several nodes, with one CPU each.

use alloc::vec::Vec;
use core::iter;

use dtoolkit::Node;
use framewright::platform::Cpus;
use framewright::{Cache, NodeId, PhysAddr, PhysRange, Run};
use machine::paging::DIRECT_MAP;
use machine::{Machine, cpu, device_tree};
use recipes::device_tree::{numa_node, ranges};

use crate::heap::TIER_SIZES;
use crate::pattern::{Block, FRAME};
use crate::scenario::{Scenario, scenarios};
use crate::{FRAMES, MEMORY};

pub const SCENARIOS: &[Scenario] = scenarios![
    numa_each_cpu_gets_local_memory_first,
    numa_falls_back_unless_the_node_was_demanded,
    numa_falls_back_to_the_nearest_node,
];

/// By the device tree, not by the allocator's own zones.
fn node_of(address: PhysAddr) -> NodeId {
    let mut nodes = device_tree::get().root().children();
    let holds = |bank: PhysRange| (bank.start()..bank.end()).contains(&address);
    let bank = nodes.find(|&node| node.name().starts_with("memory@") && ranges(node).any(holds));
    numa_node(bank.unwrap())
}

fn node_of_virtual(address: usize) -> NodeId {
    node_of(PhysAddr::new(address as u64 - DIRECT_MAP))
}

fn free_on(node: NodeId) -> u64 {
    FRAMES.drain();
    FRAMES.zones().filter(|zone| zone.node == node).map(|zone| zone.free.get()).sum()
}

fn empty(node: NodeId, into: &mut Vec<Run<'static, Machine>>) {
    let (free, first) = (free_on(node), into.len());
    assert!(free * FRAME > 24 << 20, "{node:?} has only {free} frames");
    into.extend(iter::from_fn(|| FRAMES.request(1).on_node(node).alloc().ok()));
    assert_eq!(((into.len() - first) as u64, free_on(node)), (free, 0));
    assert!(into[first..].iter().step_by(64).all(|frame| node_of(frame.start()) == node));
}

fn numa_each_cpu_gets_local_memory_first() {
    static INODES: Cache<[u8; 600], Machine> = Cache::new("inode", MEMORY.frames());

    let swapped = spin::mutex::SpinMutex::<_>::new(Vec::with_capacity(1_000));
    // In the second round each CPU has just freed memory of the other's node.
    for _ in 0..2 {
        cpu::on_all(|_| {
            let home = cpu::Current::node();
            let other = NodeId::new(1 - home.get());
            for _ in 0..20 {
                let (frame, run) = (FRAMES.alloc().unwrap(), FRAMES.request(9).alloc().unwrap());
                let blocks = TIER_SIZES.map(|size| Block::new(size, 8, 1).unwrap());
                let inode = INODES.alloc([0; 600]).unwrap();
                assert_eq!([node_of(frame.start()), node_of(run.start())], [home; 2]);
                assert_eq!(
                    blocks.each_ref().map(|block| node_of_virtual(block.address())),
                    [home; 3]
                );
                assert_eq!(node_of_virtual(inode.as_ptr().addr()), home);
                swapped.lock().push((home, frame, blocks, inode));

                let preferred = FRAMES.request(1).prefer_node(other).alloc().unwrap();
                assert_eq!(node_of(preferred.start()), other);
            }
        });
        assert!([0, 1].iter().all(|&id| swapped.lock().iter().any(|held| held.0.get() == id)));
        cpu::on_all(|_| swapped.lock().retain(|held| held.0 == cpu::Current::node()));
    }
}

fn numa_falls_back_unless_the_node_was_demanded() {
    let home = cpu::Current::node();
    let other = NodeId::new(1 - home.get());
    let mut taken = Vec::with_capacity(20_000);
    empty(home, &mut taken);

    assert_eq!(node_of(FRAMES.alloc().unwrap().start()), other);
    assert_eq!(node_of(FRAMES.request(4).prefer_node(home).alloc().unwrap().start()), other);
    for size in TIER_SIZES {
        assert_eq!(node_of_virtual(Block::new(size, 8, 1).unwrap().address()), other);
    }
    assert!(FRAMES.request(1).on_node(home).alloc().is_err());
    assert!(FRAMES.request(1).on_node(NodeId::new(9)).alloc().is_err());

    taken.pop();
    assert_eq!(node_of(FRAMES.request(1).on_node(home).alloc().unwrap().start()), home);
}

/// The runner puts node 2 nearer to node 0 than node 1 is, so going by number would be wrong.
fn numa_falls_back_to_the_nearest_node() {
    let [first, far, near] = [0, 1, 2].map(NodeId::new);
    let next = || node_of(FRAMES.request(1).prefer_node(first).alloc().unwrap().start());
    let mut taken = Vec::with_capacity(30_000);
    assert_eq!(next(), first);
    empty(first, &mut taken);
    assert_eq!(next(), near);
    empty(near, &mut taken);
    assert_eq!(next(), far);
}
