"""Each way for a C or C++ program to get Kiln, as docs/install.md has them. The argument is KILN_CUDA_ROOT."""

import os
import shlex
import shutil
import unittest

from tests.package.stranger import FROZEN, Case
from tests.support.harness import ROOT, output, snippets

CUDA = f"-DKILN_CUDA_ROOT={os.environ.get('KILN_CUDA_ROOT', '')}"
LANGUAGES = {"C": ("app.c", "cc"), "CXX": ("app.cpp", "c++")}
FIND_PACKAGE, FETCH_CONTENT = snippets("docs/install.md", "cmake")


class Installed(Case):
    @classmethod
    def setUpClass(cls):
        super().setUpClass()
        build, first = cls.folder / "build", cls.folder / "first"
        output("cmake", "-G", "Ninja", "-S", cls.repository, "-B", build, "-DKILN_DEVELOP=OFF", CUDA)
        output("cmake", "--build", build)
        output("cmake", "--install", build, "--prefix", first)
        output("cpack", "-B", cls.folder / "archives", cwd=build)
        shutil.rmtree(build)
        cls.prefix = first.rename(cls.folder / "moved here")
        (cls.library,) = cls.prefix.rglob("libkiln.so")

    def project(self, name, language, lines=""):
        folder, source = self.folder / f"{name}-{language}", LANGUAGES[language][0]
        folder.mkdir()
        examples = snippets("README.md", "c") + snippets("docs/api.md", "c")
        (folder / source).write_text((ROOT / "tests/package/consumer.c").read_text() + "".join(examples))
        head = f"cmake_minimum_required(VERSION 3.21)\nproject(App {language})\nadd_executable(app {source})\n"
        (folder / "CMakeLists.txt").write_text(head + lines)
        return folder

    def assert_works(self, app, **env):
        self.assertEqual(output(app, cwd=self.folder, **env | {"KILN_DB": ""}), "512 right\n")

    def build(self, project, *options):
        output("cmake", "-G", "Ninja", "-S", project, "-B", project / "build", *options)
        output("cmake", "--build", project / "build")
        return project / "build/app"

    def test_find_package(self):
        for language in LANGUAGES:
            app = self.build(self.project("found", language, FIND_PACKAGE), f"-DCMAKE_PREFIX_PATH={self.prefix}")
            self.assertIn("[libkiln.so.0]", output("readelf", "-d", app))
            self.assert_works(app, **FROZEN)

    def test_pkg_config(self):
        def flags(*options):
            path = str(self.library.parent / "pkgconfig")
            return shlex.split(output("pkg-config", "--cflags", "--libs", *options, "kiln", PKG_CONFIG_PATH=path))

        for language, (source, compiler) in LANGUAGES.items():
            project = self.project("flags", language)
            output(compiler, source, "-o", "app", *flags(), cwd=project)
            self.assert_works(project / "app", LD_LIBRARY_PATH=str(self.library.parent), **FROZEN)
            static = ["-l:libkiln.a" if flag == "-lkiln" else flag for flag in flags("--static")]
            output(compiler, source, "-o", "app", *static, cwd=project)
            self.assert_works(project / "app")

    def test_fetch_content(self):
        for language in LANGUAGES:
            project = self.project("fetched", language, FETCH_CONTENT)
            self.assert_works(self.build(project, f"-DKILN_URL=file://{self.repository}", CUDA))
            output("cmake", "--install", project / "build", "--prefix", project / "prefix")
            self.assertFalse((project / "prefix").exists())

    def test_nothing_installed_has_an_rpath(self):
        for binary in self.prefix / "bin/kiln", self.library:
            self.assertNotRegex(output("readelf", "-d", binary), r"\(R(UN)?PATH\)")

    def test_another_version_of_lua_is_refused(self):
        folder = self.folder / "lua-5.5"
        folder.mkdir()
        for name, version in ("lua", "5.5.0"), ("jansson", "2.14"), ("sqlite3", "3.40"):
            (folder / f"{name}.pc").write_text(f"Name: {name}\nDescription:\nVersion: {version}\nLibs: -l{name}\n")
        configure = "cmake", "-G", "Ninja", "-S", self.repository, "-B", folder / "build", "-DKILN_DEVELOP=OFF", CUDA
        with self.assertRaisesRegex(AssertionError, r"needs Lua 5\.4, but pkg-config found 5\.5\.0"):
            output(*configure, PKG_CONFIG_LIBDIR=str(folder), PKG_CONFIG_PATH="")
        output(*configure)

    def test_the_command_is_pretuned(self):
        link = self.folder / "link"
        link.symlink_to(self.prefix / "bin/kiln")
        self.assert_pretuned(link)

    def test_the_archive(self):
        (archive,) = (self.folder / "archives").glob("kiln-*.tar.gz")
        shutil.unpack_archive(archive, self.folder / "unpacked")
        (prefix,) = (self.folder / "unpacked").iterdir()
        self.assertEqual(*({path.relative_to(root) for path in root.rglob("*")} for root in (prefix, self.prefix)))
        self.assert_pretuned(prefix / "bin/kiln")

    @unittest.skipUnless(os.geteuid() == 0, "only root can give a file away")
    def test_another_users_database_is_passed_over(self):
        database = self.prefix / "share/kiln/pretuned.db"
        self.assertIn(str(database), output(self.prefix / "bin/kiln", "doctor"))
        self.addCleanup(os.chown, database, 0, -1)
        os.chown(database, 1, -1)
        self.assertNotIn(str(database), output(self.prefix / "bin/kiln", "doctor"))
