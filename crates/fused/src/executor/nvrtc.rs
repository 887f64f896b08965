//! NVIDIA's run-time compiler. It is installed with libtorch, and needs no GPU.
//!
//! `cudarc` has these bindings, but searches only the loader's path, for one major version.

use std::ffi::{CString, c_char, c_int, c_void};
use std::path::{Path, PathBuf};
use std::ptr::{null, null_mut};

use anyhow::{Context, Result, ensure};
use libloading::Library;

use crate::KernelSource;

type Program = *mut c_void;
type CStringArray = *const *const c_char;

/// The compiler's result.
pub struct Cubin {
    /// Machine code, for `cuModuleLoadData`.
    pub image: Vec<u8>,
    /// The compiler's messages, with the kernel's register count and spills.
    pub log: String,
}

/// The loaded library.
pub struct Nvrtc {
    library: Library,
    /// NVRTC opens this by its name alone, which works only if it is already loaded.
    _builtins: Option<Library>,
    version: String,
}

/// Calls a function of the library, and fails unless it returns `NVRTC_SUCCESS`.
macro_rules! call {
    ($library:expr, $name:expr, $($argument:expr => $type:ty),*) => {{
        // SAFETY: each call states the signature of `nvrtc.h`, and its pointers outlive it.
        let status = unsafe {
            $library.get::<unsafe extern "C" fn($($type),*) -> c_int>($name)
                .map(|function| function($($argument),*))
        };
        match status {
            Ok(0) => Ok(()),
            Ok(status) => Err(anyhow::anyhow!("{} returned {status}", $name)),
            Err(error) => Err(anyhow::Error::from(error)),
        }
    }};
}

/// The first file in `directory` named `{stem}.so.{major}*`, or the same with a hash after `stem`.
fn find_library(directory: &Path, stem: &str, major: u32) -> Option<PathBuf> {
    let paths = directory.read_dir().ok()?.flatten();
    paths.map(|entry| entry.path()).find(|path| {
        let name = path.file_name().unwrap_or_default().to_string_lossy();
        let parts = name.strip_prefix(stem);
        parts
            .and_then(|rest| rest.split_once(&format!(".so.{major}")))
            .is_some_and(|(hash, _)| hash.chars().all(|c| c == '-' || c.is_ascii_hexdigit()))
    })
}

impl Nvrtc {
    /// Loads the NVRTC of CUDA `major` that belongs to the libtorch in `libtorch_directory` (its
    /// `lib`): that of the archive, that of PyTorch's wheels, or else the system's library.
    pub fn open(libtorch_directory: &Path, major: u32) -> Result<Self> {
        let get_wheel_directory =
            |name: &str| libtorch_directory.join(format!("../../nvidia/{name}/lib"));
        let directories = [
            libtorch_directory.into(),
            get_wheel_directory(&format!("cu{major}")),
            get_wheel_directory("cuda_nvrtc"),
        ];
        let find_library_path =
            |stem| (directories.iter()).find_map(|directory| find_library(directory, stem, major));
        // SAFETY: the initializers of NVIDIA's libraries have no preconditions.
        let load_library = |path: PathBuf| unsafe { Library::new(&path) };
        let builtins = find_library_path("libnvrtc-builtins")
            .map(load_library)
            .transpose()?;
        let system_name = format!("libnvrtc.so.{major}");
        let library =
            load_library(find_library_path("libnvrtc").unwrap_or(system_name.clone().into()))
                .with_context(|| {
                    format!("cannot load {system_name} from {directories:?} or LD_LIBRARY_PATH")
                })?;
        let (mut major, mut minor) = (0, 0);
        call!(library, "nvrtcVersion", &mut major => *mut c_int, &mut minor => *mut c_int)?;
        Ok(Self {
            library,
            _builtins: builtins,
            version: format!("{major}.{minor}"),
        })
    }

    /// The version, such as `13.0`.
    pub fn version(&self) -> &str {
        &self.version
    }

    /// The compiler's options for `source` on `architecture`, such as 90 for `sm_90`.
    pub(super) fn list_options(source: &KernelSource, architecture: u32) -> Vec<String> {
        let mut options = vec![
            format!("--gpu-architecture=sm_{architecture}"),
            "--ptxas-options=--verbose".into(),
        ];
        options.extend(source.fast_math.then(|| "--use_fast_math".into()));
        options
    }

    /// Compiles `source` for `architecture`, such as 90 for `sm_90`.
    pub fn compile(&self, source: &KernelSource, architecture: u32) -> Result<Cubin> {
        let (text, name) = (CString::new(&*source.text)?, CString::new(source.name)?);
        let options = Self::list_options(source, architecture).into_iter();
        let options = options.map(CString::new).collect::<Result<Vec<_>, _>>()?;
        let pointers: Vec<_> = options.iter().map(|option| option.as_ptr()).collect();
        let mut program = null_mut();
        call!(
            self.library, "nvrtcCreateProgram",
            &mut program => *mut Program, text.as_ptr() => *const c_char,
            name.as_ptr() => *const c_char, 0 => c_int, null() => CStringArray, null() => CStringArray
        )?;
        let status = call!(
            self.library, "nvrtcCompileProgram",
            program => Program, pointers.len() as c_int => c_int, pointers.as_ptr() => CStringArray
        );
        let [log, image] = ["ProgramLog", "CUBIN"].map(|kind| self.read_output(program, kind));
        call!(self.library, "nvrtcDestroyProgram", &mut program => *mut Program)?;
        let log = String::from_utf8_lossy(&log?).replace('\0', "");
        ensure!(
            status.is_ok(),
            "NVRTC {} failed for sm_{architecture}: {log}",
            self.version
        );
        Ok(Cubin { image: image?, log })
    }

    fn read_output(&self, program: Program, kind: &str) -> Result<Vec<u8>> {
        let (size_name, name) = (format!("nvrtcGet{kind}Size"), format!("nvrtcGet{kind}"));
        let mut size = 0;
        call!(self.library, &*size_name, program => Program, &mut size => *mut usize)?;
        let mut bytes = vec![0; size];
        call!(self.library, &*name, program => Program, bytes.as_mut_ptr() => *mut u8)?;
        Ok(bytes)
    }
}
