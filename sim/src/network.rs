//! Requests that are lost, late or repeated, and answers that are lost.

use std::{rc::Rc, time::Duration};

use crate::{executor::Tray, store::Store, world::World};

const TIMEOUT: Duration = Duration::from_millis(500);

pub enum Lost {
    /// The sender knows that it never left.
    NotSent,
    /// It may have taken effect, or may yet.
    Unknown,
}

impl World {
    /// Runs `serve` at the far end. Once it has left, it does so whatever becomes of its sender.
    pub async fn send<T: 'static>(
        self: &Rc<Self>,
        may_repeat: bool,
        serve: impl Fn(&World) -> T + 'static,
    ) -> Result<T, Lost> {
        if self.goes_wrong() {
            self.pause(1..5).await;
            return Err(Lost::NotSent);
        }
        let answers = Tray::new();
        let serve = Rc::new(serve);
        let copies = if self.goes_wrong() { 0 } else { 1 + usize::from(may_repeat && self.goes_wrong()) };
        for _ in 0..copies {
            let world = self.clone();
            let answers = answers.clone();
            let serve = serve.clone();
            self.executor.spawn(&self.outside, async move {
                let is_late = world.goes_wrong();
                world.pause(if is_late { 100..4000 } else { 1..15 }).await;
                if is_late {
                    world.note("late", format_args!("a request arrives"));
                }
                let answer = serve(&world);
                if !world.goes_wrong() {
                    world.pause(1..15).await;
                    answers.put(&world.executor, answer);
                }
            });
        }
        answers.take(&self.executor, TIMEOUT).await.pop().ok_or(Lost::Unknown)
    }

    /// One statement that has no condition. `None` if it is unknown whether it ran.
    pub async fn tell(self: &Rc<Self>, statement: impl Fn(&mut Store, &World) + 'static) -> Option<()> {
        self.ask(move |store, world| {
            statement(store, world);
            Some(())
        })
        .await
    }

    /// One statement. `None` if it did not apply, or if that is unknown.
    pub async fn ask<T: 'static>(
        self: &Rc<Self>,
        statement: impl Fn(&mut Store, &World) -> Option<T> + 'static,
    ) -> Option<T> {
        let serve = move |world: &World| {
            (!world.store_is_down.get()).then(|| statement(&mut world.store.borrow_mut(), world))?
        };
        self.send(false, serve).await.ok()?
    }
}
