//! Runs tasks one at a time, and jumps the clock to whichever is due next.

use std::{
    cell::{Cell, RefCell},
    cmp::Reverse,
    collections::BinaryHeap,
    future::poll_fn,
    pin::Pin,
    rc::Rc,
    task::{Context, Poll, Waker},
    time::Duration,
};

/// The tasks of one process are frozen and killed together.
#[derive(Default)]
pub struct Process {
    pub is_dead: Cell<bool>,
    pub thaws_at: Cell<Duration>,
}

struct Task {
    future: Option<Pin<Box<dyn Future<Output = ()>>>>,
    process: Rc<Process>,
    /// Only its latest entry in the queue counts.
    turn: u64,
}

#[derive(Default)]
pub struct Executor {
    now: Cell<Duration>,
    tasks: RefCell<Vec<Task>>,
    queue: RefCell<BinaryHeap<Reverse<(Duration, u64, usize)>>>,
    turns: Cell<u64>,
    current: Cell<usize>,
}

impl Executor {
    pub fn now(&self) -> Duration {
        self.now.get()
    }

    pub fn spawn(&self, process: &Rc<Process>, future: impl Future<Output = ()> + 'static) {
        let task = self.tasks.borrow().len();
        self.tasks.borrow_mut().push(Task {
            future: Some(Box::pin(future)),
            process: process.clone(),
            turn: 0,
        });
        self.wake(task, self.now());
    }

    fn wake(&self, task: usize, at: Duration) {
        self.turns.update(|turns| turns + 1);
        self.tasks.borrow_mut()[task].turn = self.turns.get();
        self.queue.borrow_mut().push(Reverse((at, self.turns.get(), task)));
    }

    pub async fn sleep(&self, duration: Duration) {
        self.wake(self.current.get(), self.now() + duration);
        let mut has_slept = false;
        poll_fn(|_| if std::mem::replace(&mut has_slept, true) { Poll::Ready(()) } else { Poll::Pending })
            .await;
    }

    /// Runs until `last` dies, and then drops every task.
    pub fn run(&self, last: &Process) {
        while !last.is_dead.get() {
            let Reverse((at, turn, task)) = self.queue.borrow_mut().pop().expect("a live process has a task");
            self.now.set(at);
            let (process, latest) =
                self.tasks.borrow().get(task).map(|task| (task.process.clone(), task.turn)).unwrap();
            if turn != latest || process.is_dead.get() {
                continue;
            }
            if process.thaws_at.get() > at {
                // Which of its tasks wakes first is a matter of chance.
                self.wake(task, process.thaws_at.get() + Duration::from_micros(turn * 7919 % 20_000));
                continue;
            }
            self.current.set(task);
            let mut future =
                self.tasks.borrow_mut()[task].future.take().expect("an ended task is not queued");
            if future.as_mut().poll(&mut Context::from_waker(Waker::noop())).is_pending() {
                self.tasks.borrow_mut()[task].future = Some(future);
            }
        }
        drop(self.tasks.take());
    }
}

/// What other tasks have left for one task.
pub struct Tray<T> {
    items: RefCell<Vec<T>>,
    waiter: Cell<Option<usize>>,
}

impl<T> Tray<T> {
    pub fn new() -> Rc<Self> {
        Rc::new(Self { items: RefCell::default(), waiter: Cell::default() })
    }

    pub fn put(&self, executor: &Executor, item: T) {
        self.items.borrow_mut().push(item);
        self.waiter.take().into_iter().for_each(|waiter| executor.wake(waiter, executor.now()));
    }

    /// Waits for something, but no longer than `patience`.
    pub async fn take(&self, executor: &Executor, patience: Duration) -> Vec<T> {
        if self.items.borrow().is_empty() {
            self.waiter.set(Some(executor.current.get()));
            executor.sleep(patience).await;
            self.waiter.set(None);
        }
        self.items.take()
    }
}
