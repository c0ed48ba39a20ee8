//! The `identity` file: the format of a data directory, and whose it is.

use std::fs;
use std::io;
use std::path::Path;

use super::{damaged, files};

/// Covers every file in the directory, and the encoding of entries and records.
const FORMAT: u32 = 1;
pub(super) const FILE: &str = "identity";
pub(super) const DRAFT: &str = "identity.new";

/// Whose data a directory holds.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Identity {
    /// The id that the operator gave the node.
    pub node: u64,
    /// The directory's own random id. Raft knows a member by this, so an emptied directory is a
    /// stranger to it and cannot cast its predecessor's vote.
    pub directory: u64,
    /// The cluster it belongs to, once it has founded or joined one.
    pub cluster: Option<u64>,
    /// Whether its state was found to differ from the majority's. It may then never serve again.
    pub diverged: bool,
    /// Whether a restore or a recovery has begun to rewrite it, and not finished.
    pub unfinished: bool,
}

impl Identity {
    /// The identity of a directory that has yet to join a cluster.
    pub fn new(node: u64, directory: u64) -> Self {
        Self { node, directory, cluster: None, diverged: false, unfinished: false }
    }

    /// Reads the identity of a directory, if it has one.
    pub(super) fn load(dir: &Path) -> io::Result<Option<Self>> {
        let path = dir.join(FILE);
        let bytes = match fs::read(&path) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => return Ok(None),
            result => result.map_err(files::at(&path))?,
        };
        let text = String::from_utf8_lossy(&bytes);
        let field =
            |name: &str| text.lines().find_map(|line| line.strip_prefix(name)?.strip_prefix(' '));
        if let Some(format) =
            field("tenure-format").and_then(|f| f.parse::<u32>().ok()).filter(|f| *f > FORMAT)
        {
            let message = format!(
                "{} has format {format}, and this release reads format {FORMAT}; run the newer release that wrote it",
                dir.display()
            );
            return Err(io::Error::new(io::ErrorKind::Unsupported, message));
        }
        let hex = |name| u64::from_str_radix(field(name)?, 16).ok();
        let parse = || {
            let (node, diverged) = (field("node")?.parse().ok()?, field("diverged")?.parse().ok()?);
            let (directory, cluster) = (hex("directory")?, hex("cluster"));
            Some(Self {
                node,
                directory,
                cluster,
                diverged,
                unfinished: field("unfinished").is_some(),
            })
        };
        // Rendering it again checks the checksum, and everything else with it.
        let identity = parse().filter(|identity| identity.render() == text);
        identity.map(Some).ok_or_else(|| damaged(format_args!("{} is damaged", path.display())))
    }

    pub(super) fn save(&self, dir: &Path) -> io::Result<()> {
        let draft = dir.join(DRAFT);
        fs::write(&draft, self.render())?;
        files::sync(&draft)?;
        fs::rename(&draft, dir.join(FILE))?;
        files::sync(dir)
    }

    fn render(&self) -> String {
        let Self { node, directory, cluster, diverged, unfinished } = self;
        let unfinished = if *unfinished { "unfinished true\n" } else { "" };
        let cluster = cluster.map_or("none".into(), |id| format!("{id:016x}"));
        let text = format!(
            "tenure-format {FORMAT}\nnode {node}\ndirectory {directory:016x}\ncluster {cluster}\ndiverged {diverged}\n{unfinished}"
        );
        format!("{text}checksum {:08x}\n", crc32fast::hash(text.as_bytes()))
    }
}
