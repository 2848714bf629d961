//! The device-tree recipe on a tree that a loader has edited, which QEMU's own never is.
#![forbid(unsafe_code)]

use alloc::vec::Vec;

use dtoolkit::fdt::Fdt;
use framewright::map::Region;
use framewright::{NodeId, PhysRange};

use crate::scenario::{Scenario, scenarios};

pub const SCENARIOS: &[Scenario] = scenarios![loader_edits_to_the_device_tree_hide_nothing];

const BEGIN_NODE: u32 = 1;
const END_NODE: u32 = 2;
const PROPERTY: u32 = 3;
const NO_OP: u32 = 4;
const END: u32 = 9;

/// Writes a flattened tree, with `no_ops` before each token but the first and the last.
#[derive(Default)]
struct Writer {
    no_ops: usize,
    structure: Vec<u8>,
    strings: Vec<u8>,
}

fn cells(values: &[u32]) -> Vec<u8> {
    values.iter().flat_map(|value| value.to_be_bytes()).collect()
}

impl Writer {
    fn token(&mut self, token: &[u32], data: &[u8]) {
        let no_ops = if self.structure.is_empty() { 0 } else { self.no_ops };
        self.structure.extend(cells(&[NO_OP]).repeat(no_ops));
        self.structure.extend(cells(token).iter().chain(data));
        self.structure.resize(self.structure.len().next_multiple_of(4), 0);
    }

    fn node(&mut self, name: &str, properties: &[(&str, &[u8])], children: impl FnOnce(&mut Self)) {
        self.token(&[BEGIN_NODE], &[name.as_bytes(), &[0]].concat());
        for (name, value) in properties {
            self.token(&[PROPERTY, value.len() as u32, self.strings.len() as u32], value);
            self.strings.extend(name.bytes().chain([0]));
        }
        children(self);
        self.token(&[END_NODE], &[]);
    }

    /// With one entry in the reservation block.
    fn finish(mut self, reserved: [u32; 2]) -> Vec<u8> {
        self.structure.extend(cells(&[END]));
        let (structure, strings) = (self.structure.len() as u32, self.strings.len() as u32);
        let (block_at, structure_at) = (40, 72);
        let (strings_at, size) = (structure_at + structure, structure_at + structure + strings);
        let header =
            [0xd00d_feed, size, structure_at, strings_at, block_at, 17, 16, 0, strings, structure];
        let block = [0, reserved[0], 0, reserved[1], 0, 0, 0, 0];
        [cells(&header), cells(&block), self.structure, self.strings].concat()
    }
}

fn tree(no_ops: usize) -> Vec<u8> {
    let (one, mut writer) = (&cells(&[1])[..], Writer { no_ops, ..Writer::default() });
    let widths = [("#address-cells", one), ("#size-cells", one)];
    let memory = ("device_type", &b"memory\0"[..]);
    writer.node("", &widths, |root| {
        root.node("soc", &widths, |soc| soc.node("uart@0", &[("reg", &cells(&[0, 8]))], |_| {}));
        root.node("memory@100000", &[memory, ("reg", &cells(&[0x10_0000, 0x10_0000]))], |_| {});
        let (second, off) = (cells(&[0x40_0000, 0x8000]), cells(&[0x80_0000, 0x8000]));
        root.node("memory@400000", &[memory, ("reg", &second), ("numa-node-id", one)], |_| {});
        root.node("memory@800000", &[memory, ("reg", &off), ("status", b"disabled\0")], |_| {});
        root.node("reserved-memory", &widths, |reserved| {
            reserved.node("sbi@110000", &[("reg", &cells(&[0x11_0000, 0x1000]))], |_| {});
            reserved.node("tee@120000", &[("reg", &cells(&[0x12_0000, 0x2000]))], |_| {});
        });
        let (start, end) = (cells(&[0x13_0000]), cells(&[0x13_3000]));
        root.node("chosen", &[("linux,initrd-start", &start), ("linux,initrd-end", &end)], |_| {});
        root.node("distance-map", &[("distance-matrix", &cells(&[0, 1, 33]))], |_| {});
    });
    writer.finish([0x14_0000, 0x4000])
}

/// A loader deletes a node or a property by writing no-op tokens over it.
fn loader_edits_to_the_device_tree_hide_nothing() {
    let (kernel, address) = (PhysRange::at(0x15_0000, 0x5000), 0x16_0000);
    for no_ops in [0, 1, 3] {
        let bytes = tree(no_ops);
        let tree = Fdt::new(&bytes).expect("the tree is well formed");
        let found: Vec<_> = recipes::device_tree::regions(tree, address, kernel).collect();
        let expected = [
            Region::usable(PhysRange::at(0x10_0000, 0x10_0000)),
            Region::usable(PhysRange::at(0x40_0000, 0x8000)).on_node(NodeId::new(1)),
            Region::reserved(PhysRange::at(0x14_0000, 0x4000)),
            Region::reserved(PhysRange::at(0x11_0000, 0x1000)),
            Region::reserved(PhysRange::at(0x12_0000, 0x2000)),
            Region::reserved(PhysRange::at(0x13_0000, 0x3000)),
            Region::reserved(kernel),
            Region::reserved(PhysRange::at(address, bytes.len() as u64)),
        ];
        assert_eq!(found, expected, "with {no_ops} no-op tokens");
        assert_eq!(recipes::device_tree::distance(tree, NodeId::new(1), NodeId::new(0)), 33);
    }
}
