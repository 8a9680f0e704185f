//! Runs a kernel on the thread pool while the calling thread watches for Ctrl-C and shows progress.

use std::cell::RefCell;
use std::sync::mpsc::{RecvTimeoutError, channel};
use std::sync::{Arc, Mutex, PoisonError};
use std::time::Duration;

use epiknot_numerics::{Control, Error};
use pyo3::exceptions::{PyKeyboardInterrupt, PyOSError};
use pyo3::{import_exception, prelude::*};
use rayon::{ThreadPool, ThreadPoolBuilder};

import_exception!(epiknot.errors, DataError);
import_exception!(epiknot.errors, ConvergenceError);

const POLL: Duration = Duration::from_millis(50);

/// Runs `kernel` without the interpreter lock. Rayon calls inside it use epiknot's pool.
pub fn run<T: Send>(
    py: Python<'_>,
    label: &str,
    kernel: impl FnOnce(&Control) -> epiknot_numerics::Result<T> + Send,
) -> PyResult<T> {
    let mut output = None;
    run_boxed(py, label, Box::new(|control| kernel(control).map(|value| output = Some(value))))?;
    Ok(output.expect("the kernel succeeded"))
}

type BoxedKernel<'a> = Box<dyn FnOnce(&Control) -> epiknot_numerics::Result<()> + Send + 'a>;

/// Not generic, so that the channel and the scope are compiled once and not for each kernel.
fn run_boxed(py: Python<'_>, label: &str, kernel: BoxedKernel<'_>) -> PyResult<()> {
    let pool = get_pool(py)?;
    let control = &Control::default();
    let mut watcher = Watcher { label, bar: None };
    let outcome = py.detach(|| {
        pool.in_place_scope(|scope| {
            let (sender, receiver) = channel();
            scope.spawn(move |_| drop(sender.send(kernel(control))));
            loop {
                match receiver.recv_timeout(POLL) {
                    Ok(result) => return result.map_err(to_python),
                    Err(RecvTimeoutError::Timeout) => {
                        Python::attach(|py| watcher.poll(py, control)).inspect_err(|_| control.stop())?;
                    }
                    // The kernel panicked; leaving the scope raises that panic instead.
                    Err(RecvTimeoutError::Disconnected) => {
                        return Err(to_python(Error::Interrupted));
                    }
                }
            }
        })
    });
    if let Some(bar) = watcher.bar {
        bar.call_method0(py, "close")?;
    }
    outcome
}

pub fn to_python(error: Error) -> PyErr {
    match error {
        Error::Interrupted => PyKeyboardInterrupt::new_err(()),
        Error::Data(message) => DataError::new_err(message),
        Error::Convergence(message) => ConvergenceError::new_err(message),
    }
}

struct Watcher<'a> {
    label: &'a str,
    bar: Option<Py<PyAny>>,
}

impl Watcher<'_> {
    fn poll(&mut self, py: Python<'_>, control: &Control) -> PyResult<()> {
        py.check_signals()?;
        let bar = match &mut self.bar {
            Some(bar) => bar,
            empty => {
                let class = py.import("epiknot.progress")?.getattr("Progress")?;
                empty.insert(class.call1((self.label,))?.unbind())
            }
        };
        bar.call_method1(py, "show", control.progress())?;
        Ok(())
    }
}

/// A pool, and the process whose threads it has.
struct Owned {
    process: u32,
    pool: Arc<ThreadPool>,
}

impl Drop for Owned {
    fn drop(&mut self) {
        // A forked child has the parent's pool but none of its threads, and must not wake them.
        if self.process != std::process::id() {
            std::mem::forget(Arc::clone(&self.pool));
        }
    }
}

/// The pool for the current thread setting.
///
/// Callers share the cores through one pool. With one thread each has a pool of its own, so that
/// the threads of an executor do not queue.
fn get_pool(py: Python<'_>) -> PyResult<Arc<ThreadPool>> {
    // Only locked while attached, so no fork finds it held.
    static SHARED: Mutex<Option<Owned>> = Mutex::new(None);
    thread_local!(static THREAD_POOL: RefCell<Option<Owned>> = const { RefCell::new(None) });
    let settings = py.import("epiknot.parallel")?;
    match settings.call_method0("get_threads")?.extract()? {
        1 => THREAD_POOL.with_borrow_mut(|slot| reuse_or_build(slot, 1)),
        threads => {
            let mut slot = SHARED.lock().unwrap_or_else(PoisonError::into_inner);
            reuse_or_build(&mut slot, threads)
        }
    }
}

fn reuse_or_build(slot: &mut Option<Owned>, threads: usize) -> PyResult<Arc<ThreadPool>> {
    let process = std::process::id();
    if let Some(owned) =
        slot.as_ref().filter(|owned| owned.process == process && owned.pool.current_num_threads() == threads)
    {
        return Ok(Arc::clone(&owned.pool));
    }
    let pool = ThreadPoolBuilder::new()
        .num_threads(threads)
        .stack_size(16 << 20)
        .thread_name(|index| format!("epiknot-{index}"))
        .build()
        .map(Arc::new)
        .map_err(|error| PyOSError::new_err(error.to_string()))?;
    Ok(Arc::clone(&slot.insert(Owned { process, pool }).pool))
}
