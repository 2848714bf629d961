//! Sizes on the command line.

use anyhow::{Result, anyhow};
use framewright::Bytes;

/// `4096`, `16K`, `768M` or `1T`. Every unit is a power of 1,024, however it is spelled.
pub fn parse(text: &str) -> Result<Bytes> {
    let binary = parse_size::Config::new().with_binary();
    let size =
        binary.parse_size(text).map_err(|_| anyhow!("sizes are written 4096, 16K, 768M or 1T"));
    size.map(Bytes::new)
}
