//! A virtio block device that reads and writes framewright's DMA memory.

use core::ptr::NonNull;

use dtoolkit::Node;
use framewright::{GIB, KIB, PhysAddr};
use machine::device_tree;
use machine::paging::DIRECT_MAP;
use virtio_drivers::device::blk::{SECTOR_SIZE, VirtIOBlk};
use virtio_drivers::transport::mmio::MmioTransport;
use virtio_drivers::transport::{DeviceType, Transport};
use virtio_drivers::{BufferDirection, Hal};

use crate::FRAMES;
use crate::scenario::{Scenario, scenarios};

pub const SCENARIOS: &[Scenario] = scenarios![dma_reaches_a_virtio_block_device];

struct Framewright;

// SAFETY: DMA memory is zeroed, aligned to a frame and not aliased; devices are identity-mapped.
unsafe impl Hal for Framewright {
    fn dma_alloc(pages: usize, _: BufferDirection) -> (u64, NonNull<u8>) {
        let memory = FRAMES.request(pages as u64).below(4 * GIB).alloc_dma().unwrap();
        let pointer = memory.as_ptr().cast();
        (memory.into_run().into_raw().get(), pointer)
    }

    unsafe fn dma_dealloc(address: u64, _: NonNull<u8>, pages: usize) -> i32 {
        // SAFETY: the driver gives back what `dma_alloc` gave it.
        i32::from(unsafe { FRAMES.free(PhysAddr::new(address), pages as u64) }.is_err())
    }

    unsafe fn mmio_phys_to_virt(address: u64, _: usize) -> NonNull<u8> {
        NonNull::with_exposed_provenance((address as usize).try_into().unwrap())
    }

    /// Data lies in the direct map; the driver's own headers lie on the identity-mapped stack.
    unsafe fn share(buffer: NonNull<[u8]>, _: BufferDirection) -> u64 {
        let address = buffer.cast::<u8>().expose_provenance().get() as u64;
        address.checked_sub(DIRECT_MAP).unwrap_or(address)
    }

    unsafe fn unshare(_: u64, _: NonNull<[u8]>, _: BufferDirection) {}
}

/// The runner fills the first 64 KiB of the disk, and expects their complement in the next 64 KiB.
fn dma_reaches_a_virtio_block_device() {
    const LENGTH: usize = 64 << 10;

    let tree = device_tree::get();
    let bus = tree.find_node("/soc").unwrap_or(tree.root());
    let slots = bus.children().filter(|node| node.name().starts_with("virtio_mmio@"));
    let mut transports = slots.filter_map(|node| {
        let registers = recipes::device_tree::ranges(node).next()?;
        // SAFETY: the tree says that these are a virtio device's registers.
        unsafe {
            let header = Framewright::mmio_phys_to_virt(registers.start().get(), 0);
            MmioTransport::new(header.cast(), registers.size().get() as usize).ok()
        }
    });
    let transport = transports.find(|transport| transport.device_type() == DeviceType::Block);
    let mut disk = VirtIOBlk::<Framewright, _>::new(transport.unwrap()).unwrap();

    let request = FRAMES.request(16).below(4 * GIB).boundary(64 * KIB);
    let memory = [(); 2].map(|()| request.alloc_dma().unwrap());
    let [out, back] = memory.each_ref().map(|memory| {
        assert!(memory.start().get() < 4 << 30);
        // SAFETY: each buffer is owned, zeroed and this long.
        unsafe { memory.as_ptr().cast::<[u8; LENGTH]>().as_mut() }
    });
    disk.read_blocks(0, out).unwrap();
    out.iter_mut().for_each(|byte| *byte = !*byte);
    disk.write_blocks(LENGTH / SECTOR_SIZE, out).unwrap();
    disk.read_blocks(LENGTH / SECTOR_SIZE, back).unwrap();
    assert!(out == back, "the disk returned other data");
}
