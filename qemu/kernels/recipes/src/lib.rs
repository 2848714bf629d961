//! One recipe for each loader, to copy into a kernel: its memory map as framewright regions.
//!
//! Regions may overlap and come in any order, so a recipe only converts. What the loader calls usable
//! although it is not, such as the kernel itself, is added as one more region that is reserved.

#![no_std]

#[cfg(feature = "bootloader_api")]
pub mod bootloader;
#[cfg(all(feature = "bootloader-0_9", target_arch = "x86_64"))]
pub mod bootloader_0_9;
#[cfg(feature = "device-tree")]
pub mod device_tree;
#[cfg(feature = "limine")]
pub mod limine;
pub mod multiboot;
#[cfg(feature = "multiboot2")]
pub mod multiboot2;
#[path = "../../../starter/src/pvh.rs"]
pub mod pvh;
#[cfg(feature = "uefi")]
pub mod uefi;
