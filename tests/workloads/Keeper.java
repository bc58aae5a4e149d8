import java.io.InputStream;
import java.nio.ByteBuffer;
import java.nio.charset.StandardCharsets;
import java.util.ArrayList;
import java.util.HashSet;
import java.util.List;
import java.util.Set;
import java.util.function.IntConsumer;
import java.util.stream.IntStream;
import java.util.zip.Deflater;
import java.util.zip.Inflater;

/**
 * usage: Keeper SCENARIO COUNT
 *
 * Keeps memory outside the Java heap, or in it. It waits before and after the scenario, as work.h's step() does. For
 * each method that keeps something it writes Java's own stack trace to stderr, as one line.
 */
public class Keeper {
    static final List<Object> kept = new ArrayList<>();
    static final Set<String> traced = new HashSet<>();
    static final byte[] zipped = new byte[4096];

    static void step() throws Exception {
        if (System.getenv("GATE") == null) return;
        System.out.print('.');
        System.out.flush();
        System.in.read();
    }

    static void printTrace() {
        StackTraceElement[] frames = new Throwable().getStackTrace();
        StringBuilder line = new StringBuilder("trace");
        for (int i = 2; i < frames.length; i++) {
            StackTraceElement frame = frames[i];
            line.append(' ').append(frame.getClassName()).append('.').append(frame.getMethodName());
            line.append('@').append(frame.getFileName()).append(':').append(frame.getLineNumber());
        }
        System.err.println(line);
    }

    static <T> T keep(String caller, T object) {
        if (traced.add(caller)) printTrace();
        kept.add(object);
        return object;
    }

    static void frame() {
        keep("frame", ByteBuffer.allocateDirect(1008));
    }

    static void unzip() throws Exception {
        Inflater inflater = keep("unzip", new Inflater());
        inflater.setInput(zipped);
        inflater.inflate(new byte[10]);
    }

    /** Its two calls of `frame` differ only in their lines. */
    static void serve(int request) {
        if (request % 4 != 3) {
            frame();
        } else {
            frame();
        }
        try {
            if (request % 100 == 0) unzip();
        } catch (Exception error) {
            throw new IllegalStateException(error);
        }
    }

    static void serveAll(int count) {
        IntStream.range(0, count).forEach(request -> serve(request));
    }

    static class Shape {
        int sides() {
            return 0;
        }
    }

    static class Square extends Shape {
        @Override
        int sides() {
            return 4;
        }
    }

    /** Loading Square undoes what its caller was compiled to assume, while that is on the stack. */
    static void surprise(boolean isDue) throws Exception {
        if (!isDue) return;
        Class.forName("Keeper$Square");
        keep("surprise", ByteBuffer.allocateDirect(1008));
    }

    static int assume(Shape shape, boolean isDue) throws Exception {
        surprise(isDue);
        return shape.sides();
    }

    public static class Made000 implements IntConsumer {
        @Override
        public void accept(int size) {
            buffers.add(ByteBuffer.allocateDirect(size));
        }
    }

    public static final List<ByteBuffer> buffers = new ArrayList<>();

    static class Loader extends ClassLoader {
        Class<?> define(byte[] bytes) {
            return defineClass(null, bytes, 0, bytes.length);
        }
    }

    /** Class MadeN keeps 5000 + 8 N bytes. Each is unloaded before the next is made, so they share their addresses. */
    static void makeClasses(int count) throws Exception {
        InputStream file = Keeper.class.getResourceAsStream("Keeper$Made000.class");
        String template = new String(file.readAllBytes(), StandardCharsets.ISO_8859_1);
        for (int i = 1; i <= count; i++) {
            String name = "Made" + Integer.toString(1000 + i).substring(1);
            runOnce(template.replace("Made000", name).getBytes(StandardCharsets.ISO_8859_1), 5000 + 8 * i);
            System.gc();
        }
    }

    static void runOnce(byte[] bytes, int size) throws Exception {
        ((IntConsumer) new Loader().define(bytes).getConstructor().newInstance()).accept(size);
    }

    static void run(String scenario, int count) throws Exception {
        switch (scenario) {
            case "serve" -> serveAll(count);
            case "deoptimise" -> {
                for (int i = 1; i <= count; i++) assume(new Shape(), i == count);
            }
            case "unload" -> makeClasses(count);
            case "fill" -> {
                for (int i = 0; i < count; i++) kept.add(new byte[1024 - 16]);
            }
            default -> throw new IllegalArgumentException(scenario);
        }
    }

    public static void main(String[] arguments) throws Exception {
        Deflater deflater = new Deflater();
        deflater.setInput(new byte[200_000]);
        deflater.finish();
        deflater.deflate(zipped);
        deflater.end();
        step();
        for (int round = 1; round < arguments.length; round++) {
            run(arguments[0], Integer.parseInt(arguments[round]));
            step();
        }
    }
}
