"""The prefix of a model's symbols and files, which must hide nothing else."""

import re

from netkiln.errors import UsageError
from netkiln.keywords import Keyword


def c_prefix(model_name: str, chosen: str | None = None) -> str:
    """The prefix of every exported symbol and file: the user's choice, or one made from the model's name."""
    if chosen is not None:
        if not re.fullmatch(r"[A-Za-z][A-Za-z0-9_]{0,63}", chosen) or _is_reserved(chosen):
            raise UsageError(
                f"{Keyword('name', chosen)} cannot prefix C symbols and files",
                "Start with a letter, use letters, digits and _, and avoid `nk` and system headers and libraries.",
            )
        return chosen
    name = re.sub(r"[^a-z0-9]+", "_", model_name.lower())[:48].strip("_")
    return name if name[:1].isalpha() and not _is_reserved(name) else f"model_{name}".rstrip("_")


_TAKEN = re.compile(
    # The folder's own files and symbols, and the targets of make and CMake.
    r"nk(_.*)?|demo|selftest|layers|library|ppm|harness|accuracy|board|startup|pixels|run|kernels|programs"
    r"|test|all|clean|help|install|package"
    # The headers of C, POSIX and the usual systems and compilers, which `<name>.h` would hide.
    r"|assert|complex|ctype|errno|fenv|float|inttypes|iso646|limits|locale|math|setjmp|signal|std.*|strings?|tgmath"
    r"|threads|time|uchar|wchar|wctype|aio|cpio|devctl|dirent|dlfcn|fcntl|fmtmsg|fnmatch|ftw|glob|grp|iconv|langinfo"
    r"|libgen|libintl|monetary|mqueue|ndbm|netdb|nl_types|poll|pthread|pwd|regex|sched|search|semaphore|spawn|syslog"
    r"|tar|termios|ulimit|unistd|utime|utmpx?|wordexp|aliases|alloca|ar|argp|argz|byteswap|elf|endian|envz|err|error"
    r"|execinfo|features|fpu_control|fstab|fts|gconv|getopt|gshadow|ieee754|ifaddrs|lastlog|link|(mm_)?malloc|mcheck"
    r"|memory|mntent|nss|obstack|paths|printf|proc_service|pty|re_comp|regexp|sgtty|shadow|stab|syscall|sysexits"
    r"|termio|thread_db|ttyent|ucontext|values|wait|newlib|reent|unwind|varargs|syslimits|.*intrin|arm_.*|cpuid|omp"
    r"|windows|windef|winbase|winnt|winsock2?|conio|corecrt|crtdefs|direct|excpt|io|process|sal|tchar|vadefs"
    # Their libraries, which `lib<name>.a` would hide from -l.
    r"|[cgmz]|c_nano|c_nonshared|dl|rt|anl|crypt|mvec|nsl|resolv|util|gcc(_s|_eh)?|gcov|gomp|atomic|ssp|(a|l|t|ub)san"
    r"|nosys|rdimon|system|objc|android|log|(advapi|gdi|kernel|mingw|shell|user|ws2_)32|mingwex|msvcrt|ucrt|winpthread"
    # Their macros, such as X_OK and S_OK, which would change the meaning of `<NAME>_OK`.
    r"|[frswx]"
    # Devices on Windows, whatever the suffix.
    r"|con|prn|aux|nul|(com|lpt)\d"
)


def _is_reserved(name: str) -> bool:
    return _TAKEN.fullmatch(name.lower()) is not None
