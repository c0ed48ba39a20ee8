//! The unit of a log file: a sector that vouches for itself.
//!
//! A disk stores a sector whole or not at all, and the log only writes over zeros that are already
//! durable. So after a power cut each sector is sound or blank, and anything else is damage. No
//! write shares a sector with another, so none changes one that was acknowledged.

pub(super) const SECTOR_BYTES: usize = 512;
/// A checksum, the write's first sector, and the write's length in bytes.
const HEADER_BYTES: usize = 12;
const BODY_BYTES: usize = SECTOR_BYTES - HEADER_BYTES;

/// The sectors that one sync made durable, and how many bytes they carry.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Extent {
    pub first: u32,
    pub bytes: u32,
}

impl Extent {
    pub fn offset(self) -> u64 {
        u64::from(self.first) * SECTOR_BYTES as u64
    }

    pub fn sectors(self) -> usize {
        (self.bytes as usize).div_ceil(BODY_BYTES)
    }

    /// The sector after its last.
    pub fn end(self) -> u32 {
        self.first + self.sectors() as u32
    }
}

pub(super) enum Sector<'a> {
    Blank,
    Sound(Extent, &'a [u8]),
    Damaged,
}

/// It covers the sector's place too, so that one which lands elsewhere counts as damage.
fn checksum(file: u64, number: u32, rest: &[u8]) -> [u8; 4] {
    let mut hasher = crc32fast::Hasher::new_with_initial((file as u32).rotate_left(16) ^ number);
    hasher.update(rest);
    hasher.finalize().to_le_bytes()
}

/// Replaces `out` with the sectors that carry `bytes` at `extent`.
pub(super) fn pack(file: u64, extent: Extent, bytes: &[u8], out: &mut Vec<u8>) {
    out.clear();
    for (number, body) in (extent.first..).zip(bytes.chunks(BODY_BYTES)) {
        let mut sector = [0; SECTOR_BYTES];
        sector[4..8].copy_from_slice(&extent.first.to_le_bytes());
        sector[8..HEADER_BYTES].copy_from_slice(&extent.bytes.to_le_bytes());
        sector[HEADER_BYTES..][..body.len()].copy_from_slice(body);
        let sum = checksum(file, number, &sector[4..]);
        sector[..4].copy_from_slice(&sum);
        out.extend_from_slice(&sector);
    }
}

pub(super) fn inspect(file: u64, number: u32, sector: &[u8; SECTOR_BYTES]) -> Sector<'_> {
    if *sector == [0; SECTOR_BYTES] {
        return Sector::Blank;
    }
    let word = |at: usize| u32::from_le_bytes([0, 1, 2, 3].map(|byte| sector[at + byte]));
    let extent = Extent { first: word(4), bytes: word(8) };
    let is_inside =
        number.checked_sub(extent.first).is_some_and(|n| (n as usize) < extent.sectors());
    if is_inside && sector[..4] == checksum(file, number, &sector[4..]) {
        Sector::Sound(extent, &sector[HEADER_BYTES..])
    } else {
        Sector::Damaged
    }
}

/// The write that starts at the sector `first`, with which `sectors` begins, if all of it is there.
pub(super) fn unpack(
    file: u64,
    first: u32,
    sectors: &[[u8; SECTOR_BYTES]],
) -> Option<(Extent, Vec<u8>)> {
    let Sector::Sound(extent, _) = inspect(file, first, sectors.first()?) else { return None };
    let sectors = sectors.get(..extent.sectors()).filter(|_| extent.first == first)?;
    let mut bytes = Vec::with_capacity(sectors.len() * BODY_BYTES);
    for (number, sector) in (first..).zip(sectors) {
        match inspect(file, number, sector) {
            Sector::Sound(its, body) if its == extent => bytes.extend_from_slice(body),
            _ => return None,
        }
    }
    bytes.truncate(extent.bytes as usize);
    Some((extent, bytes))
}
