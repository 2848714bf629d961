//! A flattened device tree, as on AArch64 and RISC-V.

use fdt::Fdt;
use fdt::node::FdtNode;
use framewright::map::Region;
use framewright::{NodeId, PhysRange};

fn ranges<'a>(node: FdtNode<'_, 'a>) -> impl Iterator<Item = PhysRange> + use<'a> {
    let pairs = node.reg().into_iter().flatten();
    pairs.map(|reg| PhysRange::at(reg.starting_address.addr() as u64, reg.size.unwrap_or(0) as u64))
}

fn text<'a>(node: FdtNode<'_, 'a>, property: &str) -> Option<&'a str> {
    node.property(property)?.as_str()
}

/// The NUMA node of a memory or CPU node.
pub fn numa_node(node: FdtNode) -> NodeId {
    let id = node.property("numa-node-id").and_then(|id| id.as_usize()).unwrap_or(0);
    NodeId::new(id.try_into().expect("NUMA node ids fit 16 bits"))
}

/// Every memory node, less the reservation block, `/reserved-memory`, the ramdisk, the kernel and
/// the tree itself, which lies at physical address `address`.
pub fn regions(tree: &Fdt, address: u64, kernel: PhysRange) -> impl Iterator<Item = Region> {
    // `Fdt::memory` finds only one of the memory nodes.
    let memory = tree
        .all_nodes()
        .filter(|&node| text(node, "device_type") == Some("memory"))
        .filter(|&node| matches!(text(node, "status"), None | Some("okay" | "ok")))
        .flat_map(|node| {
            ranges(node).map(move |range| Region::usable(range).on_node(numa_node(node)))
        });
    let block = tree
        .memory_reservations()
        .map(|entry| PhysRange::at(entry.address().addr() as u64, entry.size() as u64));
    // Firmware that stays resident, such as OpenSBI, appears only here.
    let firmware = tree.find_node("/reserved-memory").into_iter().flat_map(FdtNode::children);
    let chosen = |name| Some(tree.find_node("/chosen")?.property(name)?.as_usize()? as u64);
    let ramdisk = chosen("linux,initrd-start").zip(chosen("linux,initrd-end"));
    let excluded = block
        .chain(firmware.flat_map(ranges))
        .chain(ramdisk.map(|(start, end)| PhysRange::new(start, end)))
        .chain([kernel, PhysRange::at(address, tree.total_size() as u64)]);
    memory.chain(excluded.map(Region::reserved))
}

/// The distance between two nodes by `/distance-map`, for `Config::distances`.
pub fn distance(tree: &Fdt, from: NodeId, to: NodeId) -> u8 {
    let matrix = tree.find_node("/distance-map").and_then(|map| map.property("distance-matrix"));
    let (cells, _) = matrix.map_or(&[][..], |matrix| matrix.value).as_chunks::<4>();
    let rows = cells.as_chunks::<3>().0.iter().map(|row| row.map(u32::from_be_bytes));
    let listed = |from: NodeId, to: NodeId| {
        let row = rows.clone().find(|row| row[..2] == [from.get(), to.get()].map(u32::from))?;
        Some(u8::try_from(row[2]).unwrap_or(u8::MAX))
    };
    // A tree may list each pair in one direction only.
    listed(from, to).or_else(|| listed(to, from)).unwrap_or(if from == to { 10 } else { 20 })
}
