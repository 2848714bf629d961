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

/// `Fdt::find_node` and `all_nodes` stop without a word at the no-op tokens that a loader leaves where
/// it has deleted a node. This passes over them.
fn top_nodes<'b, 'a>(tree: &'b Fdt<'a>) -> impl Iterator<Item = FdtNode<'b, 'a>> {
    tree.find_node("/").expect("a tree has a root").children()
}

/// The child of the root with that name.
pub fn top_node<'b, 'a>(tree: &'b Fdt<'a>, name: &str) -> Option<FdtNode<'b, 'a>> {
    top_nodes(tree).find(|node| node.name.split('@').next() == Some(name))
}

/// Whether a memory node is in use.
fn is_enabled(node: FdtNode) -> bool {
    matches!(text(node, "status"), None | Some("okay" | "ok"))
}

/// The NUMA node of a memory or CPU node.
pub fn numa_node(node: FdtNode) -> NodeId {
    let id = node.property("numa-node-id").and_then(|id| id.as_usize()).unwrap_or(0);
    NodeId::new(id.try_into().expect("NUMA node ids fit 16 bits"))
}

/// Every memory node, less the [`exclusions`].
pub fn regions(tree: &Fdt, address: u64, kernel: PhysRange) -> impl Iterator<Item = Region> {
    // `Fdt::memory` finds only one of the memory nodes.
    top_nodes(tree)
        .filter(|&node| text(node, "device_type") == Some("memory") && is_enabled(node))
        .flat_map(|node| {
            ranges(node).map(move |range| Region::usable(range).on_node(numa_node(node)))
        })
        .chain(exclusions(tree, address, kernel))
}

/// The reservation block, `/reserved-memory`, the ramdisk, the kernel and the tree itself, which lies at
/// physical address `address`. Under UEFI, add these to the firmware's map and ignore the memory nodes.
pub fn exclusions(tree: &Fdt, address: u64, kernel: PhysRange) -> impl Iterator<Item = Region> {
    let block = tree
        .memory_reservations()
        .map(|entry| PhysRange::at(entry.address().addr() as u64, entry.size() as u64));
    // Firmware that stays resident, such as OpenSBI, appears only here.
    let firmware = top_node(tree, "reserved-memory").into_iter().flat_map(FdtNode::children);
    let chosen = |name| Some(top_node(tree, "chosen")?.property(name)?.as_usize()? as u64);
    let ramdisk = chosen("linux,initrd-start").zip(chosen("linux,initrd-end"));
    block
        .chain(firmware.flat_map(ranges))
        .chain(ramdisk.map(|(start, end)| PhysRange::new(start, end)))
        .chain([kernel, PhysRange::at(address, tree.total_size() as u64)])
        .map(Region::reserved)
}

/// The distance between two nodes by `/distance-map`, for `Config::distances`.
pub fn distance(tree: &Fdt, from: NodeId, to: NodeId) -> u8 {
    let matrix = top_node(tree, "distance-map").and_then(|map| map.property("distance-matrix"));
    let (cells, _) = matrix.map_or(&[][..], |matrix| matrix.value).as_chunks::<4>();
    let rows = cells.as_chunks::<3>().0.iter().map(|row| row.map(u32::from_be_bytes));
    let listed = |from: NodeId, to: NodeId| {
        let row = rows.clone().find(|row| row[..2] == [from.get(), to.get()].map(u32::from))?;
        Some(u8::try_from(row[2]).unwrap_or(u8::MAX))
    };
    // A tree may list each pair in one direction only.
    listed(from, to).or_else(|| listed(to, from)).unwrap_or(if from == to { 10 } else { 20 })
}
