import java.io.BufferedReader;
import java.io.ByteArrayInputStream;
import java.io.ByteArrayOutputStream;
import java.io.InputStreamReader;
import java.io.OutputStream;
import java.nio.ByteBuffer;
import java.util.ArrayList;
import java.util.List;
import java.util.zip.GZIPInputStream;
import java.util.zip.GZIPOutputStream;

/**
 * A busy service, for the benchmark. It reads a number of requests from each line of stdin, serves them, and prints
 * "done". A request renders a page, compresses it, and reads it back. One in a hundred leaks a direct buffer.
 */
public class Service {
    static final List<ByteBuffer> kept = new ArrayList<>();

    static byte[] render(int request) {
        StringBuilder page = new StringBuilder();
        for (int row = 0; row < 200; row++) page.append("<tr><td>").append(request * 31 + row).append("</td></tr>");
        return page.toString().getBytes();
    }

    static void remember() {
        kept.add(ByteBuffer.allocateDirect(16_384));
    }

    static void serve(int request) throws Exception {
        ByteArrayOutputStream zipped = new ByteArrayOutputStream();
        try (OutputStream out = new GZIPOutputStream(zipped)) {
            out.write(render(request));
        }
        try (GZIPInputStream in = new GZIPInputStream(new ByteArrayInputStream(zipped.toByteArray()))) {
            in.readAllBytes();
        }
        if (request % 100 == 0) remember();
    }

    public static void main(String[] arguments) throws Exception {
        BufferedReader jobs = new BufferedReader(new InputStreamReader(System.in));
        for (String job = jobs.readLine(); job != null; job = jobs.readLine()) {
            int count = Integer.parseInt(job);
            for (int request = 0; request < count; request++) serve(request);
            System.out.println("done");
        }
    }
}
