//! Taking CPU time away from the servers.

use std::sync::{Arc, Weak};
use std::{fs, thread};

use anyhow::{Context, Result};
use rustix::io::Errno;
use rustix::process::Pid;
use rustix::thread::{CpuSet, sched_getaffinity, sched_setaffinity};

/// Threads that spin until this is dropped.
pub struct Hogs(Arc<()>);

impl Hogs {
    pub fn anywhere(count: usize) -> Result<Self> {
        Ok(Self::on(sched_getaffinity(None)?, count))
    }

    /// Confines the processes `pids` to one core, which they share with the hogs.
    pub fn beside(pids: impl IntoIterator<Item = u32>, count: usize) -> Result<Self> {
        let (allowed, mut core) = (sched_getaffinity(None)?, CpuSet::new());
        core.set((0..CpuSet::MAX_CPU).rfind(|cpu| allowed.is_set(*cpu)).context("no core")?);
        for pid in pids {
            for thread in fs::read_dir(format!("/proc/{pid}/task"))? {
                let id = thread?.file_name().to_string_lossy().parse()?;
                match sched_setaffinity(Pid::from_raw(id), &core) {
                    Ok(()) | Err(Errno::SRCH) => {}
                    Err(error) => return Err(error.into()),
                }
            }
        }
        Ok(Self::on(core, count))
    }

    fn on(cores: CpuSet, count: usize) -> Self {
        let hogs = Self(Arc::default());
        for _ in 0..count {
            let hogging = Arc::downgrade(&hogs.0);
            thread::spawn(move || {
                sched_setaffinity(None, &cores).expect("the cores are this process's");
                while Weak::strong_count(&hogging) > 0 {}
            });
        }
        hogs
    }
}
