//! The programs under measurement, and what they use.

use std::{
    fs::{self, File},
    os::unix::process::CommandExt,
    path::{Path, PathBuf},
    process::{Child, Command, Stdio},
    time::{Duration, Instant},
};

use rustix::process::{Pid, Signal, kill_process_group};
use tempfile::TempDir;

const PATIENCE: Duration = Duration::from_secs(600);

pub fn in_project(path: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("..").join(path)
}

pub async fn until(what: &str, mut is_so: impl AsyncFnMut() -> bool) {
    let started = Instant::now();
    while !is_so().await {
        assert!(started.elapsed() < PATIENCE, "gave up waiting until {what}");
        tokio::time::sleep(Duration::from_millis(20)).await;
    }
}

/// A part that is a shell script.
pub async fn script(name: &str) {
    assert!(Command::new(in_project("bench").join(name)).status().unwrap().success());
}

/// A shell command in a folder of its own. Dropping it ends its process group.
pub struct Process {
    child: Child,
    folder: TempDir,
}

impl Process {
    /// The script should end with an `exec`, so that the figures are the program's. `$PROJECT` is the project's root.
    pub fn start(files: &[(&str, &str)], script: &str) -> Self {
        let folder = TempDir::with_prefix("estorno-bench-").unwrap();
        files.iter().for_each(|(name, text)| fs::write(folder.path().join(name), text).unwrap());
        let (mut command, log) = (Command::new("sh"), File::create(folder.path().join("log")).unwrap());
        command.args(["-ec", script]).current_dir(&folder).env("PROJECT", in_project("")).process_group(0);
        let child =
            command.stdin(Stdio::null()).stdout(log.try_clone().unwrap()).stderr(log).spawn().unwrap();
        Self { child, folder }
    }

    pub async fn once(mut self, mut is_ready: impl AsyncFnMut(&Self) -> bool) -> Self {
        until("a program is ready", async || {
            assert!(self.child.try_wait().unwrap().is_none(), "it ended: {}", self.read("log"));
            is_ready(&self).await
        })
        .await;
        self
    }

    pub async fn once_it_says(self, words: &str) -> Self {
        self.once(async |process| process.read("log").contains(words)).await
    }

    pub async fn once_it_answers(self, url: &str) -> Self {
        self.once(async |_| crate::http::answers(url).await).await
    }

    pub fn read(&self, file: &str) -> String {
        fs::read_to_string(self.folder.path().join(file)).unwrap()
    }

    fn of_kernel(&self, file: &str) -> String {
        fs::read_to_string(format!("/proc/{}/{file}", self.child.id())).unwrap()
    }

    fn megabytes(&self, field: &str) -> f64 {
        let status = self.of_kernel("status");
        let kilobytes = status.split_once(field).and_then(|(_, rest)| rest.split_whitespace().next());
        kilobytes.unwrap().parse::<f64>().unwrap() / 1024.0
    }

    pub fn peak_megabytes(&self) -> f64 {
        self.megabytes("VmHWM:")
    }

    pub fn present_megabytes(&self) -> f64 {
        self.megabytes("VmRSS:")
    }

    pub fn processor_seconds(&self) -> f64 {
        processor_seconds(self.child.id().into())
    }
}

pub fn processor_seconds(process: i64) -> f64 {
    let stat = fs::read_to_string(format!("/proc/{process}/stat")).unwrap();
    let user_and_system = stat.rsplit_once(") ").unwrap().1.split(' ').skip(11).take(2);
    let ticks: f64 = user_and_system.map(|ticks| ticks.parse::<f64>().unwrap()).sum();
    ticks / rustix::param::clock_ticks_per_second() as f64
}

impl Drop for Process {
    fn drop(&mut self) {
        let (group, asked) = (Pid::from_child(&self.child), Instant::now());
        // A node that is asked hands its leases back, so the next need not wait for them.
        let _ = kill_process_group(group, Signal::TERM);
        while self.child.try_wait().unwrap().is_none() && asked.elapsed() < Duration::from_secs(3) {
            std::thread::sleep(Duration::from_millis(10));
        }
        let _ = kill_process_group(group, Signal::KILL);
        self.child.wait().unwrap();
        if std::thread::panicking() {
            let log = self.read("log");
            log.lines().skip(log.lines().count().saturating_sub(10)).for_each(|line| eprintln!("{line}"));
        }
    }
}
