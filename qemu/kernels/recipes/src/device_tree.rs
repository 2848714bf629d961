//! A flattened device tree, as on AArch64 and RISC-V.

use dtoolkit::error::{FdtErrorKind, FdtParseError};
use dtoolkit::fdt::{Fdt, FdtNode};
use dtoolkit::{Cells, Node, Property, ToCellInt};
use framewright::map::Region;
use framewright::{NodeId, PhysRange};

/// Checks a tree, in place of `Fdt::new`. That refuses a name of over 31 characters, as the
/// specification says, and most real boards' trees have one.
///
/// The check ends at the first such name. Damage after it causes a panic when it is read.
pub fn open(bytes: &[u8]) -> Result<Fdt<'_>, FdtParseError> {
    Fdt::new(bytes).or_else(|error| match error.kind {
        FdtErrorKind::InvalidNodeName | FdtErrorKind::InvalidPropertyName => {
            Ok(Fdt::new_unchecked(bytes))
        }
        _ => Err(error),
    })
}

/// The ranges in a node's `reg`.
pub fn ranges(node: FdtNode<'_>) -> impl Iterator<Item = PhysRange> {
    let pairs = node.reg().expect("`reg` holds whole pairs").into_iter().flatten();
    pairs.map(|reg| {
        let pair = reg.address::<u64>().ok().zip(reg.size::<u64>().ok());
        let (start, size) = pair.expect("`reg` fits 64 bits");
        PhysRange::at(start, size)
    })
}

/// A property that is a string.
pub fn text<'a>(node: FdtNode<'a>, property: &str) -> Option<&'a str> {
    node.property(property)?.value_as().ok()
}

/// A property of one or two cells.
pub fn number(node: FdtNode, property: &str) -> Option<u64> {
    node.property(property)?.value_as::<Cells>().ok()?.to_int().ok()
}

/// Whether a memory node is in use. Older trees write `ok`.
fn is_enabled(node: FdtNode) -> bool {
    matches!(text(node, "status"), None | Some("okay" | "ok"))
}

/// The NUMA node of a memory or CPU node.
pub fn numa_node(node: FdtNode) -> NodeId {
    let id = number(node, "numa-node-id").unwrap_or(0);
    NodeId::new(id.try_into().expect("NUMA node ids fit 16 bits"))
}

/// Every memory node, less the [`exclusions`].
pub fn regions(tree: Fdt<'_>, address: u64, kernel: PhysRange) -> impl Iterator<Item = Region> {
    // `Fdt::memory` finds only one of the memory nodes.
    (tree.root().children())
        .filter(|&node| text(node, "device_type") == Some("memory") && is_enabled(node))
        .flat_map(|node| {
            ranges(node).map(move |range| Region::usable(range).on_node(numa_node(node)))
        })
        .chain(exclusions(tree, address, kernel))
}

/// The reservation block, `/reserved-memory`, the ramdisk, the kernel and the tree itself, which lies at
/// physical address `address`. Under UEFI, add these to the firmware's map and ignore the memory nodes.
pub fn exclusions(tree: Fdt<'_>, address: u64, kernel: PhysRange) -> impl Iterator<Item = Region> {
    let block = tree.memory_reservations().map(|it| PhysRange::at(it.address(), it.size()));
    // Firmware that stays resident, such as OpenSBI, appears only here.
    let firmware = tree.reserved_memory().into_iter().flatten();
    let chosen = |name| number(tree.find_node("/chosen")?, name);
    let ramdisk = chosen("linux,initrd-start").zip(chosen("linux,initrd-end"));
    block
        .chain(firmware.flat_map(|node| ranges(*node)))
        .chain(ramdisk.map(|(start, end)| PhysRange::new(start, end)))
        .chain([kernel, PhysRange::at(address, tree.data().len() as u64)])
        .map(Region::reserved)
}

/// The distance between two nodes by `/distance-map`, for `Config::distances`.
pub fn distance(tree: Fdt, from: NodeId, to: NodeId) -> u8 {
    let matrix = tree.find_node("/distance-map").and_then(|map| map.property("distance-matrix"));
    let (cells, _) = matrix.as_ref().map_or(&[][..], Property::value).as_chunks::<4>();
    let rows = cells.as_chunks::<3>().0.iter().map(|row| row.map(u32::from_be_bytes));
    let listed = |from: NodeId, to: NodeId| {
        let row = rows.clone().find(|row| row[..2] == [from.get(), to.get()].map(u32::from))?;
        Some(u8::try_from(row[2]).unwrap_or(u8::MAX))
    };
    // A tree may list each pair in one direction only.
    listed(from, to).or_else(|| listed(to, from)).unwrap_or(if from == to { 10 } else { 20 })
}
